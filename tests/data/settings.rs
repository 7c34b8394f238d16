//! `settings.conf` as people save and type it.

use std::fs;

use keepfs::arvados::{Settings, SettingsError};

use crate::support::scratch;

const CLEAN: &str = "ARVADOS_API_HOST=zzzzz.example.org:9443\nARVADOS_API_TOKEN=v2/id/secret\n\
                     ARVADOS_API_HOST_INSECURE=true\n";

fn load(file: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Result<Settings, SettingsError> {
    let home = scratch();
    fs::create_dir_all(home.path().join(".config/arvados")).unwrap();
    fs::write(home.path().join(".config/arvados/settings.conf"), file).unwrap();
    Settings::load_from(|name| match variables.iter().find(|(key, _)| *key == name) {
        Some((_, value)) => Some(value.to_string()),
        None => (name == "HOME").then(|| home.path().display().to_string()),
    })
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let expected = load(CLEAN, &[]).unwrap();
    assert_eq!(expected.base_url.as_str(), "https://zzzzz.example.org:9443/");
    assert!(expected.token.expose() == "v2/id/secret" && expected.insecure);
    let variants = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.trim_end().to_owned(),
        format!("\u{feff}{CLEAN}"),
        format!("# My cluster\n\n{CLEAN}\nEDITOR=vi\n"),
        CLEAN.replace('=', " = ").replace('\n', " \t\n  "),
        CLEAN.replace('\n', "\u{a0}\n"),
        CLEAN.replace('\n', " # a note\n"),
        CLEAN.replace('=', "=\"").replace('\n', "\"\n"),
        CLEAN.replace('=', "='").replace('\n', "'\n"),
        CLEAN.replace("ARVADOS", "export ARVADOS"),
        CLEAN.replace("HOST=", "HOST=https://").replace("9443", "9443/"),
        CLEAN.replace("true", "Yes"),
        CLEAN.to_lowercase(),
    ];
    for text in variants {
        assert_eq!(load(&text, &[]).unwrap(), expected, "{text:?}");
    }
    assert_eq!(load([b"# caf\xe9\n", CLEAN.as_bytes()].concat(), &[]).unwrap(), expected);
}

#[test]
fn a_doubtful_line_is_named_and_never_quoted() {
    let utf16: Vec<_> =
        format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cases = [
        (CLEAN.replace("TOKEN=", "TOKEN ").into_bytes(), "line 2"),
        (CLEAN.replace("TOKEN=", "TOKEN=\"").into(), "line 2: a quote is not closed"),
        (CLEAN.replace("TOKEN=", "TOKEN=\u{201c}").into(), "line 2: ARVADOS_API_TOKEN must be"),
        (CLEAN.replace("true", "maybe").into(), "line 3: ARVADOS_API_HOST_INSECURE must be"),
        (CLEAN.replace("HOST=", "HOST=http://").into(), "line 1: ARVADOS_API_HOST must be"),
        (CLEAN.replace("HOST=", "HOST=me:secret@").into(), "line 1: ARVADOS_API_HOST must be"),
        (utf16, "line 1: expected KEY=value, in UTF-8"),
        (Vec::new(), "--local STORE"),
    ];
    for (file, expected) in cases {
        let message = load(file, &[]).unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains("secret"), "{message}");
    }
}

#[test]
fn the_environment_wins_unless_it_is_blank() {
    let variables = [("ARVADOS_API_TOKEN", "other"), ("ARVADOS_API_HOST", " ")];
    let settings = load(CLEAN, &variables).unwrap();
    assert_eq!((settings.token.expose(), settings.base_url.port()), ("other", Some(9443)));
    assert!(!format!("{settings:?}").contains("other"));
}
