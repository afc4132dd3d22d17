//! Recording CUDA events, in whichever context a stream's handle refers to.
//!
//! An event can be recorded only on a stream of its own context. Those of primary contexts are kept
//! for reuse. One for a guest context is made for a single use, since the guest may not last.

use super::CudaDriver;
use super::api::{Api, INVALID_HANDLE, NO_TIMING, call};
use super::context::{guest, on_device, within};
use crate::driver::{DriverError, Event, PER_THREAD_STREAM, Stream};
use cudarc::driver::sys::{CUcontext, CUevent, CUstream};
use std::ptr::null_mut;

/// The handles up to this one name a default stream of the current context.
const LAST_DEFAULT_STREAM: u64 = PER_THREAD_STREAM;

impl Event {
    /// The CUDA events behind this one: the primary context's and the guest's, where they exist.
    pub(super) fn handles(&self) -> impl Iterator<Item = CUevent> {
        [self.handle, self.in_guest].into_iter().filter(|&at| at != 0).map(|at| at as CUevent)
    }
}

/// Records `event` on `stream`, first creating it if it is 0.
fn record(api: &Api, event: &mut u64, stream: CUstream) -> Result<(), DriverError> {
    if *event == 0 {
        let mut created = null_mut();
        call!(api.cuEventCreate(&mut created, NO_TIMING))?;
        *event = created as u64;
    }
    call!(api.cuEventRecord(*event as CUevent, stream))
}

impl CudaDriver {
    /// Marks the end of the work now queued on `stream`, with a spare event if there is one.
    pub(super) fn record_event(&mut self, stream: Stream) -> Result<Event, DriverError> {
        let device = stream.device;
        let handle = self.spare_events.entry(device).or_default().pop().unwrap_or(0);
        let mut event = Event { device, handle, in_guest: 0 };
        match self.mark(&mut event, stream) {
            Ok(()) => Ok(event),
            Err(error) => {
                self.recycle_event(event);
                Err(error)
            }
        }
    }

    /// Records `event` in the primary context, and in the guest that `stream` belongs to or may
    /// mean.
    fn mark(&mut self, event: &mut Event, stream: Stream) -> Result<(), DriverError> {
        // A per-thread stream may be another thread's, which this one cannot name. The legacy
        // default stream stands in, since it is ordered after the stream of every thread.
        let handle = if stream.handle == PER_THREAD_STREAM { 0 } else { stream.handle } as CUstream;
        let guest = match on_device(stream.device, |api| record(api, &mut event.handle, handle)) {
            Err(DriverError::Call { code: INVALID_HANDLE, .. })
                if stream.handle > LAST_DEFAULT_STREAM =>
            {
                let mut context = null_mut();
                on_device(stream.device, |api| call!(api.cuStreamGetCtx(handle, &mut context)))?;
                Some(context)
            }
            recorded => recorded.and_then(|()| guest_behind(stream))?,
        };
        guest.map_or(Ok(()), |guest| within(guest, |api| record(api, &mut event.in_guest, handle)))
    }

    /// Keeps the primary context's event for reuse, and destroys the guest's.
    pub(super) fn recycle_event(&mut self, Event { device, handle, in_guest }: Event) {
        if handle != 0 {
            self.spare_events.entry(device).or_default().push(handle);
        }
        if in_guest != 0 {
            // If this fails, the event is destroyed along with its context.
            let _ = on_device(device, |api| call!(api.cuEventDestroy_v2(in_guest as CUevent)));
        }
    }
}

/// The guest whose default stream `stream` may mean, besides the primary context's.
fn guest_behind(stream: Stream) -> Result<Option<CUcontext>, DriverError> {
    if stream.handle <= LAST_DEFAULT_STREAM { guest(stream.device) } else { Ok(None) }
}

/// Whether work queued on `stream` would go into a graph instead of running.
pub fn is_capturing(stream: Stream) -> Result<bool, DriverError> {
    let ask = |api: &Api| {
        let mut status = 0;
        call!(api.cuStreamIsCapturing(stream.handle as CUstream, &mut status))?;
        Ok(status != 0)
    };
    Ok(on_device(stream.device, ask)?
        || guest_behind(stream)?.map_or(Ok(false), |guest| within(guest, ask))?)
}
