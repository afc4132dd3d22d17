//! The Python stack behind an allocation.
//!
//! PyTorch releases the GIL before it allocates. Taking it back can cost milliseconds and can
//! deadlock, so the thread's frames are read directly. The usual allocation only hashes them.

mod codes;
mod direct;
mod epochs;
mod folders;
pub mod inputs;
pub mod interpreter;
mod layout;
mod locals;
pub mod names;
mod native;
mod origin;
mod public;
pub mod workspace;

pub use epochs::epoch_counter;
pub use folders::Folders;
pub use locals::variables;
pub use native::{Client, NativeStack, Object};
pub use origin::Origin;

use crate::engine;
use crate::sync::lock;
use direct::Reader;
use origin::SavedStack;
use pyo3::prelude::*;
use rustc_hash::FxBuildHasher;
use std::any::Any;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use vramscope::settings::Settings;
use vramscope::track::{Caller, Context, Frame, Input, Models};

/// How this process's frames are read. [`start`] decides it once.
struct Mode {
    /// The direct reader, unless it is not wanted or does not fit this interpreter.
    reader: Option<Reader>,
    /// Whether the public API is used in its place. That ends if the GIL is once too slow to come.
    is_public: AtomicBool,
    folders: Folders,
    /// The code of `Module.__call__`, whose first variable is the module. It is never freed.
    module_call: usize,
    /// The thread that will shut the interpreter down, or 0 if it is not known.
    main_thread: AtomicUsize,
}

static MODE: OnceLock<Mode> = OnceLock::new();
/// Whether reading has ended. The interpreter's shutdown frees the state of daemon threads while
/// they still run, so reading stops before that.
static STOPPED: AtomicBool = AtomicBool::new(false);
/// How many threads other than the main one are reading their frames.
static READERS: AtomicUsize = AtomicUsize::new(0);
static WANTS_NATIVE: AtomicBool = AtomicBool::new(false);

/// Takes over the `native_stacks` setting. Call it whenever the settings change.
pub fn follow(settings: &Settings) {
    WANTS_NATIVE.store(settings.native_stacks, Relaxed);
}

/// Whether stacks are to have native frames beneath Python's.
#[inline]
pub fn wants_native() -> bool {
    WANTS_NATIVE.load(Relaxed)
}

/// What a job is told when its allocations get no Python stacks.
fn note_blindness(why: &str) {
    engine::note(format!(
        "{why}, so allocations have no Python stacks. Call vramscope.step() after each step to find leaks without them."
    ));
}

/// Chooses how to read frames. `wanted` is the value of `VRAMSCOPE_FRAMES`.
pub fn start(module_call: &Bound<'_, PyAny>, folders: Folders, wanted: &str) {
    let py = module_call.py();
    let _ = locals::types(py);
    let mode = MODE.get_or_init(|| {
        let reader = (!matches!(wanted, "public" | "none")).then(|| Reader::new(py)).flatten();
        let is_main = || {
            // `current_thread` would list a thread that Python did not start, for good.
            let threading = py.import("threading")?;
            let main = threading.call_method0("main_thread")?.getattr("ident")?;
            threading.call_method0("get_ident")?.eq(main)
        };
        Mode {
            reader: reader.filter(|it| codes::watch(module_call) && agrees(py, it, &folders)),
            is_public: AtomicBool::new(wanted == "public"),
            folders,
            module_call: module_call.clone().into_ptr() as usize,
            main_thread: AtomicUsize::new(if is_main().unwrap_or(false) {
                direct::thread_state()
            } else {
                0
            }),
        }
    });
    match wanted {
        _ if mode.reader.is_some() => {}
        "public" => engine::note(
            "This Python's frames are read through its public API, which is slower.".into(),
        ),
        "none" => note_blindness("VRAMSCOPE_FRAMES is none"),
        _ => note_blindness("This Python's frames cannot be read safely"),
    }
}

/// Whether frames are read without the GIL, and so may be read with a device locked.
pub fn are_read_directly() -> bool {
    MODE.get().is_some_and(|mode| mode.reader.is_some())
}

/// Whether the direct reader and the public API give the same functions and lines for this stack.
fn agrees(py: Python<'_>, reader: &Reader, folders: &Folders) -> bool {
    let mut direct = Vec::new();
    // SAFETY: the GIL is held, so the interpreter is alive.
    codes::resolve(unsafe { reader.frames(direct::thread_state()) }, folders, &mut direct);
    let lines = |frames: Vec<Frame>| frames.into_iter().map(|frame| (frame.function, frame.line));
    let public = public::frames(py, direct::thread_state(), folders);
    public.is_ok_and(|public| lines(public).eq(lines(direct)))
}

/// Ends all reading for good, and waits up to two seconds for the threads that are reading.
pub fn stop(py: Python<'_>) {
    STOPPED.store(true, SeqCst);
    // The wait is bounded because a reader may be queuing for a device that is stuck. Such a reader
    // checks `STOPPED` again before it reads.
    let deadline = Instant::now() + Duration::from_secs(2);
    py.detach(|| {
        while READERS.load(SeqCst) > 0 && Instant::now() < deadline {
            std::thread::yield_now();
        }
    });
}

/// Holds this module's locks.
pub struct Paused {
    _guards: [Box<dyn Any>; 3],
}

/// Takes the locks of the stack and code caches, for a fork.
pub fn pause() -> Paused {
    Paused {
        _guards: [Box::new(lock(&origin::STACKS)), Box::new(lock(&codes::CODES)), native::pause()],
    }
}

/// Resets the reader in a forked child, where the forking thread is the main and only one.
pub fn forget_other_threads() {
    READERS.store(0, SeqCst);
    if let Some(mode) = MODE.get() {
        mode.main_thread.store(direct::thread_state(), SeqCst);
    }
}

/// Permission to read this thread's frames. While one exists, [`stop`] holds back the interpreter's
/// shutdown.
struct Permit {
    mode: &'static Mode,
    thread: usize,
    /// Whether it is counted in `READERS`. The main thread's is not, since that thread does the
    /// shutdown.
    counted: bool,
}

impl Permit {
    /// A permit for this thread state. `None` if it is 0, or if reading has not started or has
    /// stopped.
    #[inline]
    fn new(thread: usize) -> Option<Self> {
        let mode = MODE.get().filter(|_| thread != 0)?;
        let counted = thread != mode.main_thread.load(SeqCst);
        if counted {
            READERS.fetch_add(1, SeqCst);
        }
        Some(Self { mode, thread, counted }).filter(|_| !STOPPED.load(SeqCst))
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if self.counted {
            READERS.fetch_sub(1, SeqCst);
        }
    }
}

/// Mixes one word into a hash, by a folded multiplication. Two different stacks share a fingerprint
/// about once in 2^64.
#[inline]
fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word) * 0x9e37_79b9_7f4a_7c15;
    (product as u64) ^ (product >> 64) as u64
}

/// The calling thread's stack, valid for one call into this library. The direct reader hashes it at
/// once, and resolves its frames only on demand.
pub struct PythonCaller<'a> {
    fingerprint: u64,
    models: Models,
    /// The stack that called `backward()`, if this thread is working for another's call.
    beneath: Option<&'a SavedStack>,
    permit: Option<Permit>,
    /// The frames from the public API. They are read in advance, because that takes the GIL.
    public_frames: Vec<Frame>,
    context: Context,
    native: Option<Native>,
}

/// The native part of a caller's stack.
struct Native {
    stack: Arc<NativeStack>,
    from_adapter: bool,
    /// Whether no Python code is behind the call. Then these are the job's own frames, in which its
    /// loops are looked for.
    is_whole_stack: bool,
}

impl<'a> PythonCaller<'a> {
    /// Gives `work` the stack of a call from the adapter, with native frames if the settings ask for
    /// them. Returning it would cost two copies in every allocation.
    #[inline(always)]
    pub fn with<T>(
        origin: Option<&'a Origin>,
        context: Context,
        work: impl FnOnce(&Self) -> T,
    ) -> T {
        let thread = direct::thread_state();
        let mut caller = Self::unread(thread, origin, context);
        caller.read(thread);
        if wants_native() {
            caller.add_native(NativeStack::here(), true);
        }
        work(&caller)
    }

    /// Adds native frames to the stack and to its fingerprint. `from_adapter` hides the adapter's.
    #[cold]
    pub fn add_native(&mut self, stack: Arc<NativeStack>, from_adapter: bool) {
        self.fingerprint = mix(self.fingerprint, stack.fingerprint);
        let is_whole_stack = !from_adapter && !self.has_frames();
        self.native = Some(Native { stack, from_adapter, is_whole_stack });
    }

    /// Whether any Python code is behind the call.
    pub fn has_frames(&self) -> bool {
        let has_own = self.permit.as_ref().is_some_and(|Permit { mode, thread, .. }| {
            // SAFETY: the permit is held.
            mode.reader
                .as_ref()
                .is_some_and(|reader| unsafe { reader.frames(*thread) }.next().is_some())
        });
        has_own || self.beneath.is_some() || !self.public_frames.is_empty()
    }

    /// The native frames if their `is_whole_stack` equals `whole_stack`, and otherwise none.
    fn native_frames(&self, whole_stack: bool) -> Vec<Frame> {
        let native = self.native.as_ref().filter(|native| native.is_whole_stack == whole_stack);
        native.map(|native| native.stack.frames(native.from_adapter)).unwrap_or_default()
    }

    /// Captures the Python stack alone. On an autograd thread it continues the stack of `origin`.
    pub fn python_only(origin: Option<&'a Origin>, context: Context) -> Self {
        let thread = direct::thread_state();
        let mut caller = Self::unread(thread, origin, context);
        caller.read(thread);
        caller
    }

    #[inline(always)]
    fn unread(thread: usize, origin: Option<&'a Origin>, context: Context) -> Self {
        let beneath = origin.and_then(|origin| origin.beneath(thread)).map(|stack| &**stack);
        let seed = mix(beneath.map_or(0, |stack| stack.fingerprint), codes::generation());
        Self {
            fingerprint: mix(
                seed,
                u64::from(context.workspace) << 1 | u64::from(context.grad_mode),
            ),
            models: Models::default(),
            beneath,
            permit: Permit::new(thread),
            public_frames: Vec::new(),
            context,
            native: None,
        }
    }

    #[inline(always)]
    fn read(&mut self, thread: usize) {
        match self.permit.as_ref().map(|permit| permit.mode) {
            Some(mode @ Mode { reader: Some(reader), .. }) => {
                self.hash_frames(reader, thread, mode.module_call)
            }
            Some(mode) if mode.is_public.load(Relaxed) => self.read_publicly(thread, mode),
            _ => {}
        }
        if let Some(stack) = self.beneath.filter(|stack| stack.models.outermost != 0) {
            self.models.outermost = stack.models.outermost;
        }
    }

    /// Captures the Python stack, unless that would need the GIL. It is safe with a device locked.
    pub fn if_direct() -> Option<Self> {
        are_read_directly().then(|| Self::python_only(None, Context::default()))
    }

    /// Hashes each frame's current instruction, and notes the outermost and innermost modules that
    /// are being called.
    #[inline(always)]
    fn hash_frames(&mut self, reader: &Reader, thread: usize, module_call: usize) {
        let (mut hash, mut models) = (self.fingerprint, Models::default());
        // SAFETY: `self.permit` is held.
        for frame in unsafe { reader.frames(thread) } {
            hash = mix(hash, frame.place());
            if frame.code() == module_call {
                // SAFETY: a method has at least the variable `self`.
                models.outermost = unsafe { frame.local(0) } as u64;
                if models.innermost == 0 {
                    models.innermost = models.outermost;
                }
            }
        }
        (self.fingerprint, self.models) = (hash, models);
    }

    #[cold]
    fn read_publicly(&mut self, thread: usize, mode: &'static Mode) {
        let Some(frames) = public::own_frames(thread, &mode.folders) else {
            mode.is_public.store(false, Relaxed);
            return note_blindness("Another thread kept the GIL while one was allocating");
        };
        self.public_frames = frames;
        for Frame { function, line, offset } in &self.public_frames {
            self.fingerprint =
                mix(self.fingerprint, FxBuildHasher.hash_one((function, line, offset)));
        }
    }
}

impl Caller for PythonCaller<'_> {
    #[inline]
    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    #[inline]
    fn models(&self) -> Models {
        self.models
    }

    fn frames(&self) -> Vec<Frame> {
        let mut frames = self.beneath.map(|stack| stack.frames.to_vec()).unwrap_or_default();
        frames.extend_from_slice(&self.public_frames);
        if let Some(Permit { mode: Mode { reader: Some(reader), folders, .. }, thread, .. }) =
            self.permit
            && !STOPPED.load(SeqCst)
        {
            // SAFETY: the permit is held.
            codes::resolve(unsafe { reader.frames(thread) }, folders, &mut frames);
        }
        frames.extend(self.native_frames(true));
        frames
    }

    fn inner_frames(&self) -> Vec<Frame> {
        self.native_frames(false)
    }

    fn context(&self) -> Context {
        self.context
    }

    fn input(&self) -> Option<Input> {
        let Permit { mode, thread, .. } = self.permit.as_ref().filter(|_| !STOPPED.load(SeqCst))?;
        // SAFETY: the permit is held.
        let frames = unsafe { mode.reader.as_ref()?.frames(*thread) };
        let calls = Vec::from_iter(frames.filter(|frame| frame.code() == mode.module_call));
        // SAFETY: each of these frames runs `Module.__call__`.
        calls.into_iter().rev().find_map(|frame| unsafe { inputs::of_call(frame) })
    }
}

/// A hash of the files and lines on the calling thread's stack. Unlike a fingerprint, it stays the
/// same for as long as the job runs.
pub fn place(py: Python<'_>) -> Option<u64> {
    let frames = public::frames(py, direct::thread_state(), &MODE.get()?.folders).ok()?;
    Some(
        FxBuildHasher
            .hash_one(Vec::from_iter(frames.iter().map(|it| (&it.function.file, it.line)))),
    )
}
