//! The adapter's sources travel inside the library, so that the two cannot disagree.

macro_rules! sources {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../adapter/", $name)))),*]
    };
}

pub const SOURCES: &[(&str, &str)] = sources![
    "abi.h",
    "versions.h",
    "support.h",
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

/// What `bench` compiles, besides the adapter.
pub const REPLAY_SOURCES: [(&str, &str); 2] = [
    ("replay.cpp", include_str!("../../replay/replay.cpp")),
    ("counter.cpp", include_str!("../../replay/counter.cpp")),
];
