//! The text of an out-of-memory error.
//!
//! Frameworks recognise the error by its first sentence, and take the words `illegal` and
//! `required rank` for a different error. File and function names come from the job, so they are
//! checked for those.

use super::DeviceName;
use crate::diagnose::Finding;
use crate::pool::{Refusal, Usage};
use crate::units::pytorch_size;

/// Words the error as PyTorch does, and adds the verdict, summary and own line of `reason`.
pub(super) fn out_of_memory(
    name: DeviceName,
    refusal: &Refusal,
    usage: Usage,
    reason: Option<Finding>,
) -> String {
    let card = match name {
        DeviceName::Cuda(index) => format!("GPU {index}"),
        DeviceName::Host => "The host driver, which stands in for a GPU,".into(),
    };
    let allowed = refusal.limit.map(|limit| format!("{} allowed; ", pytorch_size(limit)));
    let mut text = format!(
        "CUDA out of memory. Tried to allocate {}. {card} has a total capacity of {} of which {} is free. {}Of the allocated memory {} is allocated by PyTorch, and {} is reserved by PyTorch but unallocated.",
        pytorch_size(refusal.segment_size),
        pytorch_size(refusal.card.total),
        pytorch_size(refusal.card.free),
        allowed.unwrap_or_default(),
        pytorch_size(usage.allocated),
        pytorch_size(usage.reserved - usage.allocated),
    );
    if refusal.rejected {
        text += " The allocation was preemptively rejected, and the cache kept, because of throw_on_cudamalloc_oom:True.";
    }
    if let Some(reason) = reason {
        text += &format!(" vramscope: {}. {}", reason.verdict().title(), reason.summary);
        let line = reason.stack.own_line().map(|line| format!(" See {line}."));
        text.extend(line.filter(|line| {
            !line.contains("illegal")
                && !line.contains("required rank")
                && !line.contains(char::is_control)
        }));
    }
    text
}
