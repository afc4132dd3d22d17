//! The one table of roles and of library code, which jobs, snapshots and the holder search share.

use vramscope::track::Role;
use vramscope::track::roles::{
    is_library_file, is_library_symbol, is_native_library, python_function,
};

#[test]
fn pytorchs_functions_have_roles_wherever_it_is_installed() {
    let role =
        |file: &str, name: &str, torch| python_function(file.into(), name.into(), torch, &[]).role;
    for (folder, torch) in [("/env/site-packages/torch", None), ("/src/torch", Some("/src/torch"))]
    {
        for (file, name, expected) in [
            ("nn/modules/module.py", "_call_impl", Role::Model),
            ("_tensor.py", "backward", Role::Backward),
            ("optim/adam.py", "step", Role::Optimizer),
            ("optim/swa_utils.py", "update_bn", Role::Plain),
            ("utils/data/dataloader.py", "__next__", Role::Loader),
            ("nn/modules/linear.py", "__init__", Role::Parameters),
            ("nn/functional.py", "<lambda>", Role::Plain),
        ] {
            assert_eq!(role(&format!("{folder}/{file}"), name, torch), expected, "{file}");
        }
    }
    assert_eq!(role("/src/torchy/_tensor.py", "backward", Some("/src/torch")), Role::Plain);
    assert_eq!(role("/work/train.py", "closure", None), Role::Closure);
}

#[test]
fn library_code_is_told_from_the_users() {
    let folders = ["/opt/python".to_owned()];
    for (file, expected) in [
        ("/env/site-packages/timm/a.py", true),
        ("/usr/lib64/python3.12/json/decoder.py", true),
        ("/tmp/torchinductor_me/ab/cab.py", true),
        ("<eval_with_key>.3", true),
        ("/opt/python/os.py", true),
        ("/opt/python-jobs/train.py", false),
        ("/library/libtorch-demo/train.py", false),
    ] {
        assert_eq!(is_library_file(file, &folders), expected, "{file}");
    }
    assert!(is_native_library("/usr/lib/libc.so.6") && !is_native_library("/work/libmine.so"));
    for (name, expected) in [
        ("at::native::empty_cuda", true),
        ("void c10::impl::call<int>", true),
        ("_start", true),
        ("_start_worker", false),
        ("format::table", false),
    ] {
        assert_eq!(is_library_symbol(name), expected, "{name}");
    }
}
