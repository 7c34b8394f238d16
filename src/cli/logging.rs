//! The log, whose lines look like arv-mount's.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::{env, fmt, io, process};

use anyhow::Context;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Logs to `file`, or else to standard error.
pub fn start(debug: bool, file: Option<&Path>) -> anyhow::Result<()> {
    let filter = match env::var("KEEPFS_LOG").unwrap_or_default().trim() {
        // Only our own messages are sure to hold no token, so `debug` leaves the libraries' alone.
        _ if debug => "warn,keepfs=debug".to_owned(),
        // An untrusted certificate gets a message of our own.
        "" => "warn,keepfs=info,rustls_platform_verifier=off".to_owned(),
        // A filter for one part, or a misspelled level, must not hide the errors of the rest.
        given => format!("warn,{given}"),
    };
    let filter = EnvFilter::try_new(filter).context("KEEPFS_LOG is not a valid filter")?;
    let writer = match file {
        Some(path) => BoxMakeWriter::new(open(path)?),
        None => BoxMakeWriter::new(io::stderr),
    };
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false);
    log.with_writer(writer).event_format(Line).init();
    Ok(())
}

/// A log names files, so others may not read it.
pub fn open(path: &Path) -> anyhow::Result<File> {
    let file = File::options().create(true).append(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot open the log {path:?}"))
}

struct Line;

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let time = jiff::Timestamp::now().strftime("%Y-%m-%d %H:%M:%S");
        let (source, level) = (event.metadata().target(), *event.metadata().level());
        let level = if level == Level::WARN { "WARNING" } else { level.as_str() };
        write!(line, "{time} {source}[{}] {level}: ", process::id())?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
