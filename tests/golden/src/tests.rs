//! Each kind of change to a message, and whether the samples let it pass.

use serde::{Deserialize, Serialize};

const SECTION: &str = r#"
"Stop"
{"Run":{"count":3,"label":"a"}}
    variant
    .Run.count u32
    .Run.label? string
"#;

/// What the check says of [`SECTION`] for a message with those variants, and those fields in `Run`.
macro_rules! verdict {
    ([$($variant:ident),*] $(#[$attribute:meta])* {$($fields:tt)*}) => {{
        #[derive(Serialize, Deserialize)]
        $(#[$attribute])*
        struct Run {$($fields)*}
        #[derive(Serialize, Deserialize)]
        enum Order {$($variant,)* Run(Run)}
        super::message::<Order>(SECTION).map_err(|error| format!("{error:#}"))
    }};
}

#[test]
fn a_message_may_gain_a_field_that_has_a_default() {
    verdict!([Stop] { count: u32, label: Option<String> }).unwrap();
    verdict!([Stop] { count: u32, #[serde(default)] more: Vec<u8>, label: Option<String> })
        .unwrap();
}

#[test]
fn every_other_change_is_found() {
    let changes = [
        (verdict!([Halt] { count: u32, label: Option<String> }), "unknown variant `Stop`"),
        (verdict!([] { count: u32, label: Option<String> }), "unknown variant `Stop`"),
        (verdict!([Stop, Pause] { count: u32, label: Option<String> }), "the variant Pause"),
        (verdict!([Stop] { count: u32, name: Option<String> }), "is now"),
        (verdict!([Stop] { count: u32 }), "is now"),
        (verdict!([Stop] { count: u32, label: Option<String>, more: u8 }), "missing field `more`"),
        (verdict!([Stop] { count: String, label: Option<String> }), "invalid type"),
        (verdict!([Stop] { count: u64, label: Option<String> }), ".Run.count u64"),
        (verdict!([Stop] { count: Option<u32>, label: Option<String> }), ".Run.count? u32"),
        (verdict!([Stop] { count: u32, label: String }), ".Run.label string"),
        (
            verdict!([Stop] #[serde(deny_unknown_fields)] { count: u32, label: Option<String> }),
            "unknown field",
        ),
    ];
    for (verdict, words) in changes {
        assert!(verdict.as_ref().is_err_and(|it| it.contains(words)), "{words}: {verdict:?}");
    }
}

#[test]
fn an_option_or_a_list_needs_a_sample_that_fills_it() {
    let error = super::message::<(Option<u8>, Vec<u8>)>("[null,[]]").unwrap_err();
    assert_eq!(error.to_string(), "no sample has a value at .0?, a value at .1[]; add one");
}
