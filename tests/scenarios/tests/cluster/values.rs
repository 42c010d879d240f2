//! The `Given` values that a controller receives from `main` and from command-line flags.

use operator_testing::Harness;

use crate::support::*;

#[tokio::test]
async fn a_value_is_made_from_flags_or_the_operator_stops_with_the_reason() {
    let site = Site::new().await;
    let zoned = |token| subject().env("ZONED", "").env("ZONE_TOKEN", token).args(["--zone=north"]);
    let refused = last_words(&site.run(zoned("expired")).await).await;
    assert!(refused.ends_with("String`: the token has expired"), "{refused}");
    site.run(zoned("fresh")).await.logged("serving NORTH").await;
}

#[derive(clap::Args)]
struct Size {
    #[arg(long)]
    size: u8,
}

#[derive(Controller)]
struct Teller(Given<u32>);

#[hooks]
impl Teller {
    #[on_init]
    async fn tell(&self, _: &Cx) -> Result<()> {
        Err(format!("it is {}", *self.0).into())
    }
}

/// Builds an operator whose given number is twice its flag, lets `finish` extend the operator, and returns the error
/// from init.
fn told(finish: fn(Operator) -> Operator) -> String {
    let doubled = |flags: &Size| Ok(u32::from(flags.size) * 2);
    let operator = move || finish(Operator::new("test").controller::<Teller>().given_from_flags(doubled));
    Harness::new(operator).and_then(|mut harness| harness.init()).unwrap_err().to_string()
}

#[test]
fn a_test_gives_the_flags_or_what_is_made_from_them_and_is_told_of_a_wrong_type() {
    for (told, expected) in [
        (told(|operator| operator.given(Size { size: 4 })), &["it is 8"][..]),
        (told(|operator| operator.given(5_u32)), &["it is 5"]),
        (told(|operator| operator), &["--size", "Pass the flags' struct to `Operator::given`"]),
        (told(|operator| operator.given(5_u64)), &["a `u64` is given, and no field takes one", "`u32`"]),
    ] {
        assert!(expected.iter().all(|part| told.contains(part)), "{told}");
    }
}
