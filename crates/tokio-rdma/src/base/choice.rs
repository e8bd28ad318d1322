//! Settings that are one of a few named choices.

use crate::base::error::{Error, Result};

/// Reads one of the named `choices`, in any case.
pub(crate) fn parse_choice<T: Copy>(text: &str, what: &str, choices: &[(T, &str)]) -> Result<T> {
    let found = choices
        .iter()
        .find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
    found.map(|&(choice, _)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(_, name)| name).collect();
        Error::invalid_input(format!(
            "{text:?} is not a {what}: use one of {}",
            names.join(", ")
        ))
    })
}
