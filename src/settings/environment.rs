//! Deciding from the environment whether vramscope runs, and with which settings.

use super::{BACKEND, Settings, SettingsError};
use std::path::{Path, PathBuf};

/// The environment variables that hold the settings. The later wins where both set a key.
pub const VARIABLES: [&str; 2] = ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"];
/// The variable through which child processes get our backend and keys, which PyTorch would reject
/// in its own variables. It counts only while one of those, or [`SUBSTITUTE`], is set.
pub const INHERITED: &str = "VRAMSCOPE_CONF";
/// The variable that stands in for [`VARIABLES`] where they would have nothing for PyTorch, so that
/// the job finds them unset.
pub const SUBSTITUTE: &str = "VRAMSCOPE_ALLOC_CONF";

pub(super) fn variable(name: &str) -> Result<Option<String>, SettingsError> {
    match std::env::var(name) {
        Err(std::env::VarError::NotUnicode(_)) => {
            Err(SettingsError(format!("{name} is not valid UTF-8")))
        }
        value => Ok(value.ok()),
    }
}

/// Makes a function that adds the name of the variable to an error.
fn within(source: &str) -> impl Fn(SettingsError) -> SettingsError {
    move |SettingsError(why)| SettingsError(format!("in {source}, {why}"))
}

/// Whether `value` names vramscope as its backend, however that is misspelt around the name.
pub(super) fn names_ours(value: &str) -> bool {
    backends(value).iter().any(|backend| backend.contains(BACKEND))
}

/// The last backend in `value` that is not vramscope.
pub fn other_backend(value: &str) -> Option<String> {
    backends(value).into_iter().rfind(|backend| !backend.contains(BACKEND))
}

fn backends(value: &str) -> Vec<String> {
    let items = super::syntax::items(value).unwrap_or_default().into_iter();
    items.filter(|(key, _)| key == "backend").map(|(_, name)| name.to_lowercase()).collect()
}

/// The most edits by which a misspelling of the backend's name differs from it.
const MAX_SLIPS: usize = 2;

/// The settings, or `None` if the environment does not ask for vramscope.
///
/// `at_start` holds the values of [`VARIABLES`] when Python started. Libraries overwrite them, and
/// that must not switch vramscope off unless the new value names another backend. `asked` is what
/// the job passed to `install`, which switches vramscope on whatever the environment says.
pub fn choose(
    at_start: &[Option<String>],
    asked: Option<&str>,
) -> Result<Option<Settings>, SettingsError> {
    let mut current = Vec::new();
    for name in VARIABLES {
        current.extend(variable(name)?.map(|value| (name, value)));
    }
    for (name, value) in &current {
        super::backend(value).map_err(within(name))?;
    }
    if let Some(other) = current.iter().find_map(|(_, value)| other_backend(value)) {
        let is_unchanged = VARIABLES.iter().zip(at_start).all(|(name, value)| {
            value.as_ref() == current.iter().find(|(set, _)| set == name).map(|(_, value)| value)
        });
        let wants_ours = |value: &str| names_ours(value) && other_backend(value).is_none();
        if asked.is_some() || is_unchanged && current.iter().any(|(_, value)| wants_ours(value)) {
            if strsim::levenshtein(&other, BACKEND) <= MAX_SLIPS {
                return Err(SettingsError(format!(
                    "`backend:{other}` is not a backend; did you mean `backend:{BACKEND}`?"
                )));
            }
            return Err(SettingsError(format!(
                "both vramscope and backend:{other} are asked for; remove backend:{other} from {}",
                VARIABLES.join(" and ")
            )));
        }
        return Ok(None);
    }

    let earlier = earlier_values(at_start)?;
    if earlier.is_empty() && asked.is_none() && !current.iter().any(|(_, it)| names_ours(it)) {
        return Ok(None);
    }
    let mut chosen = Settings::default();
    for (name, value) in earlier {
        let with_value = chosen.with(&value).map_err(within(name))?;
        chosen = if name == SUBSTITUTE {
            with_value
        } else {
            chosen.with(&with_value.for_children())?
        };
    }
    for (name, value) in &current {
        chosen = chosen.with(value).map_err(within(name))?;
    }
    anchored(chosen.with(asked.unwrap_or_default())?).map(Some)
}

/// What a parent process or the start of this one has asked of vramscope, with the variable that
/// each value is from. A value is void once the variable that it came with is unset.
pub(super) fn earlier_values(
    at_start: &[Option<String>],
) -> Result<Vec<(&'static str, String)>, SettingsError> {
    let is_set = |name: &str| std::env::var_os(name).is_some();
    let substitute = variable(SUBSTITUTE)?.filter(|value| names_ours(value));
    let inherited =
        variable(INHERITED)?.filter(|_| substitute.is_some() || VARIABLES.into_iter().any(is_set));
    let own = VARIABLES.into_iter().zip(at_start).map(|(name, value)| {
        (
            name,
            value
                .clone()
                .filter(|it| is_set(name) && names_ours(it) && other_backend(it).is_none()),
        )
    });
    let values = [(INHERITED, inherited), (SUBSTITUTE, substitute)].into_iter().chain(own);
    Ok(values.filter_map(|(name, value)| Some((name, value?))).collect())
}

/// The settings of a program that has loaded the library. Loading it is what asks for vramscope, so
/// no variable needs to name the backend. A variable that names another backend is ignored.
pub fn for_library() -> Result<Settings, SettingsError> {
    let mut chosen = Settings::default();
    for name in [INHERITED, SUBSTITUTE].into_iter().chain(VARIABLES) {
        let Some(value) = variable(name)? else { continue };
        if super::backend(&value).map_err(within(name))?.is_none_or(|it| it.contains(BACKEND)) {
            chosen = chosen.with(&value).map_err(within(name))?;
        }
    }
    Ok(chosen)
}

/// Makes `report_dir` and `metrics_file` absolute and expands a leading `~`, since jobs change
/// their working directory later.
pub fn anchored(mut settings: Settings) -> Result<Settings, SettingsError> {
    settings.report_dir = absolute("report_dir", &settings.report_dir)?;
    if let Some(path) = &mut settings.metrics_file {
        *path = absolute("metrics_file", path)?;
    }
    Ok(settings)
}

/// A trailing slash is kept, since it says that a folder is meant.
fn absolute(key: &str, path: &Path) -> Result<PathBuf, SettingsError> {
    let rest = path.to_str().and_then(|it| it.strip_prefix("~/").or((it == "~").then_some("")));
    let at_home = |(rest, home): (&str, PathBuf)| home.join(rest.trim_start_matches('/'));
    let expanded = rest.zip(std::env::home_dir()).map(at_home);
    std::path::absolute(expanded.as_deref().unwrap_or(path)).map_err(|error| {
        let shown = path.display();
        SettingsError(format!("{key} {shown} cannot be located: {error}; give an absolute path"))
    })
}
