//! The text of an out-of-memory error.
//!
//! Frameworks recognise the error by its first sentence, and take the words `illegal` and
//! `required rank` for a different error. The diagnosis has names from the job, so any part of it
//! with those is left to the report.

use super::DeviceName;
use crate::diagnose::Finding;
use crate::pool::{Refusal, Usage};
use crate::units::pytorch_size;

/// What follows PyTorch's words.
const MARK: &str = " vramscope: ";

/// Words the error as PyTorch does.
pub(super) fn out_of_memory(name: DeviceName, refusal: &Refusal, usage: Usage) -> String {
    if refusal.is_absurd() {
        return "CUDA out of memory. Tried to allocate more than 1EB memory.".into();
    }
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
    text
}

/// `text` with the verdict, summary, own line and first remedy of `reason`, in place of any before.
pub(super) fn diagnosed(text: &str, reason: Option<&Finding>) -> String {
    let figures = text.split(MARK).next().unwrap_or(text);
    let Some(reason) = reason else { return figures.into() };
    let line = reason.stack.described().map(|line| format!("See {line}."));
    let parts = [Some(reason.summary.clone()), line, Some(format!("Fix: {}", reason.advice))];
    let start = format!("{figures}{MARK}{}.", reason.verdict().title());
    parts.into_iter().flatten().fold(start, |text, part| with(text, Some(&part)))
}

/// `text` with `part` after it, unless that would make the error look like another.
pub(super) fn with(text: String, part: Option<&str>) -> String {
    let is_safe = |part: &&str| {
        !part.contains("illegal")
            && !part.contains("required rank")
            && !part.contains(char::is_control)
    };
    part.filter(is_safe).into_iter().fold(text, |text, part| format!("{text} {part}"))
}

/// The verdict, summary and first remedy of an error that rescue has prevented.
pub(super) fn prevented(reason: &Finding) -> String {
    let verdict = reason.verdict().title();
    format!("The error would have been {verdict}. {} Fix: {}", reason.summary, reason.advice)
}
