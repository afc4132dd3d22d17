//! What a search for holders is asked, how a copy answers, and where the answer goes.

use super::copy::Fault;
use super::mailbox::Mailbox;
use pyo3::prelude::*;
use pyo3::types::PyString;
use vramscope::device::{Device, SearchReason};
use vramscope::diagnose::{Holder, HolderKind};
use vramscope::guard::{Claims, Group};
use vramscope::track::SiteId;

/// The bytes for all the answers of one search.
pub const ROOM: u32 = 4 << 20;

/// The blocks whose holders are wanted.
#[derive(Clone)]
pub enum Subject {
    /// Those of the devices' suspects.
    Suspects,
    /// Those that are growing in any open scope of `no_leaks`.
    Growing,
    /// Those that one scope has leaked, given these claims.
    Leaked(u64, Claims),
}

/// Where a group's holder is kept: on which device, and in which scope if not with the job's sites.
type Target = (i32, Option<u64>, Group);
/// A holder as it crosses from the copy: its kind, its path and the advice.
pub type Answer = (Target, [String; 3]);

/// One group of blocks.
pub struct Question {
    target: Target,
    addresses: Vec<u64>,
    grad_mode: bool,
    /// Whether it means anything if no object owns the blocks. A copy is mostly taken in the middle
    /// of an operation, whose own blocks have no owner yet.
    is_settled: bool,
}

impl Subject {
    /// The CPU seconds of each attempt, and by what factor it may visit more objects. The first is
    /// short, so that a job that is ending need not wait long. The next runs only if it must.
    fn attempts(&self) -> &'static [(f64, u32)] {
        match self {
            Self::Growing => &[(1.0, 1)],
            Self::Suspects | Self::Leaked(..) => &[(5.0, 1), (40.0, 8)],
        }
    }

    /// The groups on one device. This visits every block, so it is done in the copy.
    pub fn questions(&self, index: i32, device: &mut Device) -> Vec<Question> {
        let of_scope = |device: &mut Device, id, claims: Option<&Claims>| {
            let question = |(group, addresses, grad_mode)| {
                let target = (index, Some(id), group);
                Question { target, addresses, grad_mode, is_settled: claims.is_some() }
            };
            Vec::from_iter(device.scope_suspects(id, claims).into_iter().map(question))
        };
        match self {
            Self::Suspects => Vec::from_iter(device.suspects().into_iter().map(|it| Question {
                target: (index, None, (false, it.site.0)),
                is_settled: device.is_settled(it.site),
                addresses: it.addresses,
                grad_mode: it.grad_mode,
            })),
            Self::Growing => {
                device.open_scopes().into_iter().flat_map(|id| of_scope(device, id, None)).collect()
            }
            Self::Leaked(id, claims) => of_scope(device, *id, Some(claims)),
        }
    }

    /// Runs Python's `find` in the copy, and posts the answers of each attempt.
    pub fn answer(
        &self,
        questions: &[Question],
        find: &Bound<'_, PyAny>,
        mailbox: &Mailbox,
    ) -> PyResult<()> {
        for &(seconds, scale) in self.attempts().iter().filter(|_| !questions.is_empty()) {
            let groups = Vec::from_iter(questions.iter().map(|it| (&it.addresses, it.grad_mode)));
            let found: Vec<([Bound<'_, PyString>; 3], String)> =
                find.call1((groups, seconds, scale))?.extract()?;
            let (mut answers, mut goes_on) = (Vec::<Answer>::new(), false);
            for (question, (words, basis)) in questions.iter().zip(found) {
                goes_on |= question.is_settled && basis == "unfinished";
                if question.is_settled || basis != "absent" {
                    answers
                        .push((question.target, words.map(|it| it.to_string_lossy().into_owned())));
                }
            }
            if !mailbox.post(&serde_json::to_vec(&answers).unwrap_or_default()) || !goes_on {
                break;
            }
        }
        Ok(())
    }

    /// Records in the job that the holders on one device are unknown, and why.
    pub fn give_up(&self, index: i32, device: &mut Device, fault: &Fault) {
        match self {
            Self::Suspects => device.note_unsearched(&fault.to_string()),
            Self::Growing => {}
            Self::Leaked(id, _) => {
                for Question { target: (.., group), .. } in self.questions(index, device) {
                    device.set_scope_holder(*id, group, Holder::unknown(&fault.to_string()));
                }
            }
        }
        // The next copy is likely to be luckier in these.
        if matches!(fault, Fault::Busy | Fault::Stuck) {
            device.postpone_search(SearchReason::Grown);
        }
    }
}

/// Records in the job the answers that are about one device. A kind that is not known becomes
/// `Unknown`.
pub fn record(index: i32, device: &mut Device, answers: &[Answer]) {
    let mut of_sites = Vec::new();
    for ((_, scope, group), words) in answers.iter().filter(|((on, ..), _)| *on == index) {
        let [kind, path, advice] = words.clone();
        let kind = serde_json::from_value(kind.into()).unwrap_or(HolderKind::Unknown);
        match scope {
            Some(id) => device.set_scope_holder(*id, *group, Holder { kind, path, advice }),
            None => of_sites.push((SiteId(group.1), Holder { kind, path, advice })),
        }
    }
    device.end_search(of_sites);
}
