//! Logs on standard error.

use std::{
    backtrace::Backtrace,
    fmt,
    io::{IsTerminal, Write},
};

use serde_json::{Map, Value, json};
use tracing::{Event, Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{
    EnvFilter,
    filter::filter_fn,
    fmt::{
        FmtContext, FormatEvent, FormatFields, FormattedFields,
        format::{JsonFields, Writer},
    },
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

use super::flags::LogFormat;
use crate::{
    env::Env,
    runtime::failure::claim_panic,
    telemetry::{
        log_queue::{self, log_writer},
        may_be_logged,
    },
};

/// Validates `--log-level`, and adds `info` as the default level if the list has none.
pub(super) fn checked(directives: &str) -> Result<String, String> {
    const REMEDY: &str = "Use error, warn, info, debug or trace, or a list such as `info,my_operator=debug`";
    let directives: Vec<_> =
        directives.split(',').map(str::trim).filter(|directive| !directive.is_empty()).collect();
    // A lone word is taken for the name of a crate, so a misspelt level would silence every log.
    if let [word] = directives.as_slice()
        && word.chars().all(char::is_alphabetic)
        && word.parse::<LevelFilter>().is_err()
    {
        return Err(REMEDY.into());
    }
    let has_level = directives.iter().any(|directive| directive.parse::<LevelFilter>().is_ok());
    let all = (!has_level).then_some("info").into_iter().chain(directives).collect::<Vec<_>>().join(",");
    EnvFilter::try_new(&all).map(|_| all).map_err(|_| REMEDY.into())
}

/// Does nothing if the program has set up a subscriber of its own.
pub(super) fn start(env: &Env, format: LogFormat, directives: &str) {
    let logs = tracing_subscriber::fmt().with_env_filter(EnvFilter::new(directives)).with_writer(log_writer);
    let has_colour =
        std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let started = match format {
        LogFormat::Text => {
            logs.with_target(false).with_ansi(has_colour).finish().with(filter_fn(may_be_logged)).try_init()
        }
        LogFormat::Json => logs
            .fmt_fields(JsonFields::new())
            .event_format(FlatJson(env.clone()))
            .finish()
            .with(filter_fn(may_be_logged))
            .try_init(),
    };
    if started.is_ok() {
        log_panics(format);
    }
}

/// Installs a panic hook. A controller hook's panic is logged as that hook's failure, so it is skipped here unless
/// `RUST_BACKTRACE` is set.
fn log_panics(format: LogFormat) {
    let wants_backtrace = std::env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0");
    std::panic::set_hook(Box::new(move |panic| {
        match format {
            _ if cfg!(panic = "unwind") && claim_panic(panic) && !wants_backtrace => {}
            // The default panic hook would write directly to standard error, which can block.
            LogFormat::Text => {
                let backtrace = if wants_backtrace {
                    format!("stack backtrace:\n{}", Backtrace::capture())
                } else {
                    String::new()
                };
                let _ = log_writer().write_all(format!("{panic}\n{backtrace}").as_bytes());
            }
            LogFormat::Json if wants_backtrace => {
                tracing::error!(backtrace = %Backtrace::capture(), "{panic}")
            }
            LogFormat::Json => tracing::error!("{panic}"),
        }
        if cfg!(panic = "abort") {
            log_queue::flush();
        }
    }));
}

/// Formats an event as one flat JSON object, with the fields of its spans beside its own.
struct FlatJson(Env);

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for FlatJson {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = Map::new();
        let mut add = |fields: &str| {
            line.extend(serde_json::from_str::<Map<String, Value>>(fields).unwrap_or_default())
        };
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            span.extensions().get::<FormattedFields<JsonFields>>().into_iter().for_each(|fields| add(fields));
        }
        let mut own = String::new();
        context.format_fields(Writer::new(&mut own), event)?;
        add(&own);
        let (level, target) = (event.metadata().level().as_str(), event.metadata().target());
        for (name, value) in [
            ("timestamp", json!(format!("{:.6}", self.0.wall_time()))),
            ("level", json!(level)),
            ("target", json!(target)),
        ] {
            // If the user has a field with the same name, keep its value as `field.NAME`.
            if let Some(displaced) = line.insert(name.into(), value) {
                line.insert(format!("field.{name}"), displaced);
            }
        }
        writeln!(writer, "{}", Value::Object(line))
    }
}
