//! One conformance suite for every driver. The CUDA driver runs it on the stand-in GPU.

mod suite;

use std::process::Command;
use suite::{CARD, Memory, conform};
use vramscope::driver::Counted;
use vramscope::driver::cuda::{self, CudaDriver};
use vramscope::driver::host::HostDriver;
use vramscope::driver::model::ModelDriver;
use vramscope::units::MIB;

#[test]
fn the_model_driver() {
    conform(|| ModelDriver::new(CARD), Memory::None);
}

#[test]
fn a_counted_driver() {
    conform(|| Counted { driver: ModelDriver::new(CARD), calls: Default::default() }, Memory::None);
}

#[test]
fn the_host_driver() {
    conform(|| HostDriver::new(Some(CARD)), Memory::Addressable);
}

/// The stand-in must be preloaded, so this test starts itself again under it.
#[test]
fn the_cuda_driver() {
    if std::env::var_os("STANDIN_GPUS").is_some() {
        assert_eq!(cuda::device_count(), Ok(2));
        assert_eq!(cuda::describe(1).unwrap().1, CARD);
        assert!(!cuda::is_in_use(1));
        conform(|| CudaDriver::new(1), Memory::Addressable);
        assert_eq!([0, 1].map(cuda::is_in_use), [false, true]);
        return;
    }
    let mut command = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/standin/run.py"));
    command.args(["--gpus", "2", "--gpu-mb", &(CARD / MIB).to_string()]);
    command.arg(std::env::current_exe().unwrap()).args(["--exact", "the_cuda_driver"]);
    let output = command.output().expect("the stand-in is built by Python");
    let [printed, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success() && printed.contains(" 1 passed"), "{printed}{errors}");
    assert!(!errors.contains("stand-in:"), "{errors}");
}
