//! `cargo operator`, and the subcommands of the operators that it builds.

mod support;

mod add;
mod deploy;
mod dev;
mod external;
mod generate;
mod monitoring;
mod new;
mod pod;
