//! The adapter's C++ sources. They are embedded in the library, so that the two cannot disagree.

macro_rules! with_header {
    ($($name:literal),*) => {&[
        ("abi.h", include_str!(concat!(env!("OUT_DIR"), "/abi.h"))),
        $(($name, include_str!(concat!("../../adapter/", $name)))),*
    ]};
}

/// The name and the text of each of the adapter's files. `build.rs` generates the first, `abi.h`.
pub const SOURCES: &[(&str, &str)] = with_header![
    "versions.h",
    "support.h",
    "shapes.h",
    "backward.h",
    "history.h",
    "snapshot.h",
    "blocks.h",
    "pools.h",
    "sharing.h",
    "stats.h",
    "cuda.cpp",
    "host.cpp"
];

/// The name and the text of each file that `vramscope bench` compiles besides the adapter.
pub const REPLAY_SOURCES: [(&str, &str); 2] = [
    ("replay.cpp", include_str!("../../replay/replay.cpp")),
    ("counter.cpp", include_str!("../../replay/counter.cpp")),
];
