//! A controller whose `Given` value is built from required command-line flags.

use operator_core::prelude::*;

#[derive(clap::Args)]
struct Access {
    #[arg(long)]
    zone: String,
    #[arg(long, env = "ZONE_TOKEN")]
    zone_token: String,
}

#[derive(Controller)]
struct Zoned(Given<String>);

#[hooks]
impl Zoned {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<()> {
        tracing::info!("serving {}", *self.0);
        Ok(())
    }
}

pub fn add_to(operator: Operator) -> Operator {
    operator.controller::<Zoned>().given_from_flags(|Access { zone, zone_token }| match zone_token.as_str() {
        "expired" => Err("the token has expired".into()),
        _ => Ok(zone.to_uppercase()),
    })
}
