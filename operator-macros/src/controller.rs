//! Expands `#[derive(Controller)]`. The macro never inspects the name of a field's type, and leaves it to the `Handle`
//! trait to declare the field.

use heck::ToKebabCase;
use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{Attribute, Data, DeriveInput, Error, Result, ext::IdentExt, spanned::Spanned};

use crate::options::{Given, Known, Literal, Options, SELECTION, Takes, arguments_of};

const OPTIONS: &[Known] = &[
    ("name", Takes::Text),
    ("every_replica", Takes::Nothing),
    ("sharded", Takes::Nothing),
    ("each_member", Takes::Nothing),
    ("plannable", Takes::Nothing),
    ("spans_namespaces", Takes::Nothing),
    ("shares_cluster_objects", Takes::Nothing),
    ("serial_group", Takes::Text),
];

/// The options of `#[handle]`, besides those in `SELECTION`. The macro accepts them on any field, and the compiler
/// rejects an option for which the handle's options type has no method.
const HANDLE_OPTIONS: &[Known] = &[
    ("optional", Takes::Nothing),
    ("in_members", Takes::Nothing),
    ("recreate", Takes::Nothing),
    ("retain", Takes::Nothing),
    ("adopt", Takes::Nothing),
    ("escalate", Takes::Nothing),
    ("cross_namespace", Takes::Nothing),
    ("kinds", Takes::Names),
    ("retired", Takes::Names),
    ("by", Takes::Function),
    ("groups", Takes::Names),
    ("verbs", Takes::Verbs),
    ("subresource", Takes::Text),
    ("name", Takes::Text),
    ("help", Takes::Text),
    ("label_names", Takes::Names),
    ("buckets", Takes::Numbers),
];

pub(crate) fn expand(input: &DeriveInput) -> TokenStream {
    let (error, items) = match items(input) {
        Ok(items) => (None, items),
        Err(error) => (Some(error.into_compile_error()), stub()),
    };
    let (name, (generics, arguments, bounds)) = (&input.ident, input.generics.split_for_impl());
    quote! {
        #error
        #[automatically_derived]
        impl #generics ::operator_core::Controller for #name #arguments #bounds { #items }
    }
}

fn items(input: &DeriveInput) -> Result<TokenStream> {
    let Data::Struct(data) = &input.data else {
        return Err(Error::new(
            input.ident.span(),
            "a controller is a struct of handles. Make this a struct",
        ));
    };
    let mut on_fields = data.fields.iter().flat_map(|field| &field.attrs);
    if let Some(stray) = on_fields.find(|attribute| attribute.path().is_ident("controller")) {
        return Err(Error::new_spanned(stray, "`#[controller]` belongs on the struct. Move it there"));
    }
    if let Some(stray) = input.attrs.iter().find(|attribute| attribute.path().is_ident("handle")) {
        return Err(Error::new_spanned(stray, "`#[handle]` belongs on a field. Move it there"));
    }
    let options = options_in(&input.attrs, "controller", OPTIONS)?;
    let name = name(input, options.get("name"))?;
    let [every_replica, sharded, each_member, plannable, spans_namespaces, shares_cluster_objects] = [
        "every_replica",
        "sharded",
        "each_member",
        "plannable",
        "spans_namespaces",
        "shares_cluster_objects",
    ]
    .map(|flag| options.get(flag).is_some());
    let serial_group = options.get("serial_group").map(|Given { argument, .. }| {
        quote!(const SERIAL_GROUP: ::core::option::Option<&'static str> = ::core::option::Option::Some(#argument);)
    });
    let fields = data.fields.members().zip(&data.fields).map(|(member, field)| {
        let (handle, mut options) =
            (&field.ty, options_in(&field.attrs, "handle", &[SELECTION, HANDLE_OPTIONS].concat())?);
        let name = quote!(#member).to_string();
        let is_in_members = options.take("in_members").is_some();
        let declared = if options.is_empty() {
            let declare = quote_spanned!(handle.span()=> ::operator_core::Fields::handle::<#handle>);
            quote!(#declare(_fields.named(#name)))
        } else {
            quote!(_fields.named(#name).handle_with::<#handle>(|options| options #options))
        };
        Ok(if is_in_members {
            quote!(#member: _fields.in_members(|_fields| #declared))
        } else {
            quote!(#member: #declared)
        })
    });
    let fields = fields.collect::<Result<Vec<_>>>()?;
    Ok(quote! {
        #serial_group
        const NAME: &'static str = #name;
        const EVERY_REPLICA: bool = #every_replica;
        const SHARDED: bool = #sharded;
        const EACH_MEMBER: bool = #each_member;
        const PLANNABLE: bool = #plannable;
        const VERSION: ::core::option::Option<&'static str> = ::core::option_env!("CARGO_PKG_VERSION");
        const SPANS_NAMESPACES: bool = #spans_namespaces;
        const SHARES_CLUSTER_OBJECTS: bool = #shares_cluster_objects;

        fn declare(_fields: &mut ::operator_core::Fields<'_>) -> Self {
            Self { #(#fields),* }
        }
    })
}

fn options_in(attributes: &[Attribute], name: &str, known: &[Known]) -> Result<Options> {
    let mut arguments = Vec::new();
    for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident(name)) {
        arguments.extend(arguments_of(attribute)?);
    }
    Options::parse(arguments, known, name)
}

fn name(input: &DeriveInput, given: Option<&Given>) -> Result<TokenStream> {
    const RULE: &str = "up to 63 lower-case letters, digits and dashes";
    let is_label = |name: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        (1..=63).contains(&name.len()) && name.bytes().all(is_allowed) && name.trim_matches('-') == name
    };
    match given {
        Some(Given { literal: Some(Literal::Text(name)), argument, .. }) if !is_label(name) => {
            Err(Error::new_spanned(argument, format!("a controller cannot be called {name:?}. Use {RULE}")))
        }
        Some(given) => Ok(given.argument.clone()),
        None => match input.ident.unraw().to_string().to_kebab_case() {
            name if is_label(&name) => Ok(quote!(#name)),
            _ => Err(Error::new(
                input.ident.span(),
                format!("this controller needs a name of {RULE}. Add `#[controller(name = \"...\")]`"),
            )),
        },
    }
}

fn stub() -> TokenStream {
    quote! {
        const NAME: &'static str = "";

        fn declare(_: &mut ::operator_core::Fields<'_>) -> Self {
            ::core::unreachable!()
        }
    }
}
