//! Deciding from the environment whether vramscope runs, how, and what child processes inherit.

use super::{BACKEND, Settings, SettingsError};

/// The environment variables that hold the settings. The later wins where both set a key.
pub const VARIABLES: [&str; 2] = ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"];
/// The variable through which child processes get our backend and keys, which PyTorch would reject
/// in its own variables.
pub const INHERITED: &str = "VRAMSCOPE_CONF";

fn variable(name: &str) -> Result<Option<String>, SettingsError> {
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
    let mut named = Vec::new();
    for (name, value) in &current {
        named.extend(super::backend(value).map_err(within(name))?);
    }
    let is_ours = |backend: &String| backend.contains(BACKEND);
    match (
        named.iter().find(|backend| !is_ours(backend)),
        named.iter().any(is_ours) || asked.is_some(),
    ) {
        (Some(other), true) => {
            return Err(SettingsError(format!(
                "both vramscope and backend:{other} are asked for; remove backend:{other} from {}",
                VARIABLES.join(" and ")
            )));
        }
        (Some(_), false) => return Ok(None),
        _ => {}
    }

    // Earlier values apply only while PyTorch's variables are still set, and give only our keys.
    let inherited = variable(INHERITED)?.filter(|_| !current.is_empty());
    let mut earlier = Vec::from_iter(inherited.map(|value| (INHERITED, value)));
    for (name, value) in VARIABLES.into_iter().zip(at_start) {
        let was_ours = |value: &&String| matches!(super::backend(value), Ok(Some(backend)) if is_ours(&backend));
        if let Some(value) =
            value.as_ref().filter(was_ours).filter(|_| current.iter().any(|(set, _)| *set == name))
        {
            earlier.push((name, value.clone()));
        }
    }
    if named.is_empty() && earlier.is_empty() && asked.is_none() {
        return Ok(None);
    }
    let mut chosen = Settings::default();
    for (name, value) in earlier {
        chosen = chosen.with(&chosen.with(&value).map_err(within(name))?.for_children())?;
    }
    for (name, value) in &current {
        chosen = chosen.with(value).map_err(within(name))?;
    }
    anchored(chosen.with(asked.unwrap_or_default())?).map(Some)
}

/// The settings of a program that has loaded the library. Loading it is what asks for vramscope, so
/// no variable needs to name the backend. A variable that names another backend is ignored.
pub fn for_library() -> Result<Settings, SettingsError> {
    let mut chosen = Settings::default();
    for name in [INHERITED].into_iter().chain(VARIABLES) {
        let Some(value) = variable(name)? else { continue };
        if super::backend(&value).map_err(within(name))?.is_none_or(|it| it.contains(BACKEND)) {
            chosen = chosen.with(&value).map_err(within(name))?;
        }
    }
    Ok(chosen)
}

/// Makes `report_dir` absolute and expands a leading `~`, since jobs change their working directory
/// later.
pub fn anchored(mut settings: Settings) -> Result<Settings, SettingsError> {
    let folder = &settings.report_dir;
    let at_home =
        folder.strip_prefix("~").ok().zip(std::env::home_dir()).map(|(rest, home)| home.join(rest));
    settings.report_dir =
        std::path::absolute(at_home.as_ref().unwrap_or(folder)).map_err(|error| {
            SettingsError(format!(
                "report_dir {} cannot be located: {error}; give an absolute path",
                folder.display()
            ))
        })?;
    Ok(settings)
}

/// The variables to set so that PyTorch sees only its own keys, and children see all of them.
/// A variable stays set even if nothing is left in it: a child without either has opted out.
pub fn environment(settings: &Settings) -> Vec<(&'static str, String)> {
    let mut set: Vec<_> =
        VARIABLES.into_iter().filter(|name| std::env::var_os(name).is_some()).collect();
    if set.is_empty() {
        set.push(VARIABLES[1]);
    }
    let own = (INHERITED, settings.for_children());
    set.into_iter().map(|name| (name, settings.for_pytorch())).chain([own]).collect()
}
