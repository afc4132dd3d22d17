//! Reading the shape of a running module's input, without the GIL.
//!
//! Only the tuple and the dictionary that `Module.__call__` made of its arguments are looked into.
//! They belong to a frame of this thread, so nothing else can change them, and they keep their
//! tensors alive. A list or a dictionary of the job's could be changed by another thread, and is
//! passed over.

use super::direct::RawFrame;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;
use vramscope::track::Input;

const MAX_DIMENSIONS: usize = 8;
/// How many of a call's arguments are looked at.
const MAX_ARGUMENTS: usize = 16;
/// A tensor's object has its `TensorImpl` within this many words.
const MAX_WORDS: usize = 6;

/// `vramscope_shape_of` in the adapter.
type ShapeOf = unsafe extern "C" fn(*const c_void, &mut u64, *mut u64, usize) -> usize;

struct Tensors {
    /// The class that all tensors derive from, which is never freed.
    class: usize,
    /// Which word of a tensor's object points to its `TensorImpl`.
    word: usize,
    shape_of: ShapeOf,
}

static TENSORS: OnceLock<Tensors> = OnceLock::new();

/// Learns the layout of tensors' objects from `sample`, an instance of `class` whose `TensorImpl`
/// is at `implementation`. If it is not found there, inputs are not read.
///
/// `shape_of` is the address of the adapter's function of that name.
pub fn start(
    class: &Bound<'_, PyAny>,
    sample: &Bound<'_, PyAny>,
    implementation: usize,
    shape_of: usize,
) {
    // SAFETY: a tensor's object is longer than this, with its header and its hooks.
    let words = unsafe { std::slice::from_raw_parts(sample.as_ptr().cast::<usize>(), MAX_WORDS) };
    if let Some(word) = words.iter().position(|&it| it == implementation).filter(|_| shape_of != 0)
    {
        // SAFETY: the adapter is never unloaded, and `shapes.h` gives the function this type.
        let shape_of = unsafe { std::mem::transmute::<usize, ShapeOf>(shape_of) };
        TENSORS.get_or_init(|| Tensors {
            class: class.clone().into_ptr() as usize,
            word,
            shape_of,
        });
    }
}

impl Tensors {
    /// # Safety
    /// `object` must be null or alive.
    unsafe fn input(&self, object: *mut PyObject) -> Option<Input> {
        let (mut item_size, mut shape) = (0, [0; MAX_DIMENSIONS]);
        // SAFETY: the test of the class only reads. An instance has the layout that `start` saw, and
        // the adapter writes no more dimensions than there is room for.
        let rank = unsafe {
            if object.is_null() || ffi::PyType_IsSubtype(ffi::Py_TYPE(object), self.class as _) == 0
            {
                return None;
            }
            let tensor = object.cast::<*const c_void>().add(self.word).read();
            if tensor.is_null() {
                return None;
            }
            (self.shape_of)(tensor, &mut item_size, shape.as_mut_ptr(), MAX_DIMENSIONS)
        };
        Input::new(&shape[..rank], item_size)
    }
}

/// The input of one call of a module: its first tensor with two dimensions or more, or else with
/// one.
///
/// # Safety
/// `frame` must run `Module.__call__`, whose variables are `self`, `args` and `kwargs`.
pub(super) unsafe fn of_call(frame: RawFrame<'_>) -> Option<Input> {
    let tensors = TENSORS.get()?;
    let mut arguments = [null_mut(); MAX_ARGUMENTS];
    // SAFETY: each of these calls only reads an object of the exact type that it expects, within its
    // length, and none changes a reference count or can fail.
    unsafe {
        let [args, kwargs] = [1, 2].map(|slot| frame.local(slot) as *mut PyObject);
        let mut slots = arguments.iter_mut();
        if !args.is_null() && ffi::PyTuple_CheckExact(args) != 0 {
            for (at, slot) in (0..ffi::PyTuple_Size(args)).zip(&mut slots) {
                *slot = ffi::PyTuple_GetItem(args, at);
            }
        }
        if !kwargs.is_null() && ffi::PyDict_CheckExact(kwargs) != 0 {
            let mut position = 0;
            while slots
                .next()
                .is_some_and(|slot| ffi::PyDict_Next(kwargs, &mut position, null_mut(), slot) != 0)
            {
            }
        }
        let inputs = arguments.into_iter().filter_map(|it| tensors.input(it));
        inputs.min_by_key(|input| input.shape().len() < 2)
    }
}
