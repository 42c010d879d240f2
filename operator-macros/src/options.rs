//! Parses the options of an attribute. Each option becomes a call of the builder method with the same name.

use std::time::Duration;

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Attribute, Error, Expr, Lit, Meta, Result, Token, punctuated::Punctuated, spanned::Spanned};

/// The type of value that an option takes. The value can also be a constant, except for `Nothing` (a flag), `Parts`,
/// `Verbs` and `Operations`.
#[derive(Clone, Copy)]
pub(crate) enum Takes {
    Nothing,
    Text,
    Count,
    /// A duration that may be zero.
    Delay,
    Duration,
    Parts,
    Verbs,
    Operations,
    /// An array of strings.
    Names,
    /// An array of numbers.
    Numbers,
    Function,
}

/// The options that restrict which objects a cache holds.
pub(crate) const SELECTION: &[Known] = &[
    ("labels", Takes::Text),
    ("fields", Takes::Text),
    ("namespaces", Takes::Names),
    ("own_namespace", Takes::Nothing),
];

const PARTS: &[&str] = &["Spec", "Status", "Labels", "Annotations"];
const OPERATIONS: &[&str] = &["Create", "Update", "Delete"];
const VERBS: &[&str] = &["Get", "List", "Watch", "Create", "Update", "Patch", "Delete", "DeleteCollection"];

pub(crate) type Known = (&'static str, Takes);

pub(crate) struct Given {
    pub(crate) name: Ident,
    /// The argument of the builder method, with the span of what the user wrote.
    pub(crate) argument: TokenStream,
    pub(crate) literal: Option<Literal>,
}

/// A value that was written as a literal, so that the macro can check it against other options.
#[derive(PartialEq, PartialOrd)]
pub(crate) enum Literal {
    Text(String),
    Count(usize),
    Duration(Duration),
}

#[derive(Default)]
pub(crate) struct Options(Vec<Given>);

/// Returns the arguments between the parentheses of `attribute`.
pub(crate) fn arguments_of(attribute: &Attribute) -> Result<Vec<Expr>> {
    match &attribute.meta {
        Meta::Path(_) => Ok(Vec::new()),
        Meta::List(list) => match list.parse_args_with(Punctuated::<Expr, Token![,]>::parse_terminated) {
            Ok(arguments) => Ok(arguments.into_iter().collect()),
            Err(error) => {
                Err(Error::new(error.span(), format!("{error}. Write options as `name = value, ...`")))
            }
        },
        Meta::NameValue(pair) => Err(Error::new(pair.eq_token.span, "put the arguments in parentheses")),
    }
}

impl Options {
    /// `attribute` is the attribute's name, for error messages.
    pub(crate) fn parse(arguments: Vec<Expr>, known: &[Known], attribute: &str) -> Result<Self> {
        let mut options = Self::default();
        for argument in arguments {
            let (left, value) = match argument {
                Expr::Assign(assignment) => (*assignment.left, Some(*assignment.right)),
                alone => (alone, None),
            };
            let name = word(&left).ok_or_else(|| {
                Error::new_spanned(&left, format!("expected an option. {}", list(known, attribute)))
            })?;
            let (_, takes) = known.iter().find(|(known, _)| name == known).ok_or_else(|| {
                let remedy = closest(name, known.iter().map(|(known, _)| *known))
                    .map_or_else(|| list(known, attribute), |known| format!("Did you mean `{known}`?"));
                Error::new(name.span(), format!("`#[{attribute}]` has no option `{name}`. {remedy}"))
            })?;
            if options.get(&name.to_string()).is_some() {
                return Err(Error::new(name.span(), format!("`{name}` is given twice. Remove one")));
            }
            let (argument, literal) = takes.parse(name, value.as_ref().map(ungrouped))?;
            options.0.push(Given { name: name.clone(), argument, literal });
        }
        Ok(options)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Given> {
        self.0.iter().find(|given| given.name == name)
    }

    pub(crate) fn take(&mut self, name: &str) -> Option<Given> {
        self.0.extract_if(.., |given| given.name == name).next()
    }

    /// Fails if the option `ceiling` is shorter than the option `floor`. Only literals can be compared.
    pub(crate) fn check_order(&self, floor: &str, ceiling: &str) -> Result<()> {
        match (self.get(floor).and_then(|low| low.literal.as_ref()), self.get(ceiling)) {
            (Some(low), Some(Given { literal: Some(high), argument, .. })) if high < low => Err(
                Error::new_spanned(argument, format!("`{ceiling}` is shorter than `{floor}`. Lengthen it")),
            ),
            _ => Ok(()),
        }
    }
}

/// Emits the builder calls, as in `.timeout(..).every(..)`.
impl ToTokens for Options {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        tokens.extend(self.0.iter().map(|Given { name, argument, .. }| quote!(.#name(#argument))));
    }
}

impl Takes {
    fn example(self) -> &'static str {
        match self {
            Self::Nothing => "",
            Self::Text => r#" = "...""#,
            Self::Count => " = 4",
            Self::Delay | Self::Duration => r#" = "30s""#,
            Self::Parts => " = [spec, labels]",
            Self::Verbs => " = [get, patch]",
            Self::Operations => " = [create, update]",
            Self::Names => r#" = ["a", "b"]"#,
            Self::Numbers => " = [0.1, 1.0, 10.0]",
            Self::Function => " = Type::method",
        }
    }

    fn parse(self, name: &Ident, value: Option<&Expr>) -> Result<(TokenStream, Option<Literal>)> {
        let wrong =
            |at: &dyn ToTokens| Error::new_spanned(at, format!("write this as `{name}{}`", self.example()));
        let value = match (self, value) {
            (Self::Nothing, None) => return Ok((TokenStream::new(), None)),
            (Self::Nothing, Some(value)) => return Err(wrong(value)),
            (_, None) => return Err(wrong(name)),
            (Self::Parts, Some(value)) => return Ok((variants("Part", PARTS, value, wrong)?, None)),
            (Self::Verbs, Some(value)) => return Ok((variants("Verb", VERBS, value, wrong)?, None)),
            (Self::Operations, Some(value)) => {
                return Ok((variants("Operation", OPERATIONS, value, wrong)?, None));
            }
            (_, Some(Expr::Lit(value))) => &value.lit,
            (_, Some(value)) if starts_with_self(value) => {
                let remedy = if name == "every" { ", or call `cx.rerun_after` in the hook" } else { "" };
                let problem =
                    format!("`{name}` is set before the fields have values. Use a constant{remedy}");
                return Err(Error::new_spanned(value, problem));
            }
            (_, Some(constant)) => return Ok((constant.to_token_stream(), None)),
        };
        let zero = || Error::new(value.span(), format!("`{name}` cannot be zero. Raise it, or leave it out"));
        match (self, value) {
            (Self::Text, Lit::Str(text)) => Ok((quote!(#text), Some(Literal::Text(text.value())))),
            (Self::Count, Lit::Int(count)) => match count.base10_parse().map_err(|_| wrong(count))? {
                0 => Err(zero()),
                number => Ok((quote!(#count), Some(Literal::Count(number)))),
            },
            (Self::Delay | Self::Duration, Lit::Str(text)) => {
                let time = duration(text)?;
                if time.is_zero() && matches!(self, Self::Duration) {
                    return Err(zero());
                }
                let (seconds, nanos) = (time.as_secs(), time.subsec_nanos());
                let argument = quote_spanned!(text.span()=> ::core::time::Duration::new(#seconds, #nanos));
                Ok((argument, Some(Literal::Duration(time))))
            }
            _ => Err(wrong(value)),
        }
    }
}

/// Whether the expression starts with `self.`. A path such as `self::PERIOD` does not count, because it names a
/// constant.
fn starts_with_self(value: &Expr) -> bool {
    value.to_token_stream().into_iter().take(2).map(|token| token.to_string()).eq(["self", "."])
}

/// Parses a duration. The unit `M` is rejected, because humantime reads it as months and the user surely means minutes.
fn duration(text: &syn::LitStr) -> Result<Duration> {
    let written = text.value();
    humantime::parse_duration(&written).ok().filter(|_| !written.contains('M')).ok_or_else(|| {
        Error::new(
            text.span(),
            format!(r#"{written:?} is not a duration. Write one as "250ms", "30s" or "1h30m""#),
        )
    })
}

/// Turns a list such as `[get, patch]`, which users write in lower case, into an array of variants of the
/// `operator-core` enum `type_`.
fn variants(
    type_: &str,
    known: &[&str],
    value: &Expr,
    wrong: impl Fn(&dyn ToTokens) -> Error,
) -> Result<TokenStream> {
    let names = match value {
        Expr::Array(array) => array.elems.iter().collect(),
        alone => vec![alone],
    };
    let variant = |name: &Expr| {
        let name = word(name).ok_or_else(|| wrong(name))?;
        let variant = known.iter().find(|variant| *name == variant.to_lowercase()).ok_or_else(|| {
            let (noun, choices) = (type_.to_lowercase(), known.join("`, `").to_lowercase());
            let article = if noun.starts_with('o') { "an" } else { "a" };
            Error::new(name.span(), format!("`{name}` is not {article} {noun}. Use one of `{choices}`"))
        })?;
        let [type_, variant] = [type_, variant].map(|word| Ident::new(word, name.span()));
        Ok(quote!(::operator_core::#type_::#variant))
    };
    let variants = names.into_iter().map(variant).collect::<Result<Vec<_>>>()?;
    Ok(quote_spanned!(value.span()=> [#(#variants),*]))
}

fn word(expression: &Expr) -> Option<&Ident> {
    match ungrouped(expression) {
        Expr::Path(path) => path.path.get_ident(),
        _ => None,
    }
}

/// Removes the invisible delimiters that wrap an expression which was passed through a `macro_rules!`.
fn ungrouped(expression: &Expr) -> &Expr {
    match expression {
        Expr::Group(group) => ungrouped(&group.expr),
        plain => plain,
    }
}

fn closest<'a>(name: &Ident, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let distances = known.map(|known| (strsim::damerau_levenshtein(&name.to_string(), known), known));
    distances.filter(|(distance, known)| distance * 3 <= known.len()).min().map(|(_, known)| known)
}

fn list(known: &[Known], attribute: &str) -> String {
    let names: Vec<_> = known.iter().map(|(name, _)| format!("`{name}`")).collect();
    format!("The options of `#[{attribute}]` are {}", names.join(", "))
}
