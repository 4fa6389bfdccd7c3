//! The types of an array's elements, and what each format calls them.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The names are those of safetensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum Element {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F8E4m3,
    F8E5m2,
    F16,
    Bf16,
    F32,
    F64,
    C64,
    C128,
}

struct Facts {
    element: Element,
    bytes: usize,
    /// In kernels/mesh.h.
    code: u32,
    /// As NumPy and PyTorch call it.
    name: &'static str,
    /// NumPy's letter for its kind, if NumPy has it.
    kind: Option<char>,
}

const FACTS: [Facts; 17] = {
    const fn of(
        element: Element,
        bytes: usize,
        code: u32,
        name: &'static str,
        kind: Option<char>,
    ) -> Facts {
        Facts { element, bytes, code, name, kind }
    }
    [
        of(Element::Bool, 1, 0x10_0000, "bool", Some('b')),
        of(Element::I8, 1, 0x10_0001, "int8", Some('i')),
        of(Element::I16, 2, 0x10_0002, "int16", Some('i')),
        of(Element::I32, 4, 0, "int32", Some('i')),
        of(Element::I64, 8, 0x1_0000, "int64", Some('i')),
        of(Element::U8, 1, 0x10_0003, "uint8", Some('u')),
        of(Element::U16, 2, 0x10_0004, "uint16", Some('u')),
        of(Element::U32, 4, 0x10_0005, "uint32", Some('u')),
        of(Element::U64, 8, 0x10_0006, "uint64", Some('u')),
        of(Element::F8E4m3, 1, 0x10_0007, "float8_e4m3fn", None),
        of(Element::F8E5m2, 1, 0x10_0008, "float8_e5m2", None),
        of(Element::F16, 2, 0x4_0000, "float16", Some('f')),
        of(Element::Bf16, 2, 0x5_0000, "bfloat16", None),
        of(Element::F32, 4, 0x2_0000, "float32", Some('f')),
        of(Element::F64, 8, 0x3_0000, "float64", Some('f')),
        of(Element::C64, 8, 0x10_0009, "complex64", Some('c')),
        of(Element::C128, 16, 0x10_000a, "complex128", Some('c')),
    ]
};

impl Element {
    fn facts(self) -> &'static Facts {
        &FACTS[self as usize]
    }

    fn find(is_it: impl Fn(&Facts) -> bool) -> Option<Self> {
        FACTS.iter().find(|facts| is_it(facts)).map(|facts| facts.element)
    }

    pub(crate) fn bytes(self) -> usize {
        self.facts().bytes
    }

    pub(crate) fn code(self) -> u32 {
        self.facts().code
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        Self::find(|facts| facts.code == code)
    }

    /// As in `f8`, with no byte order.
    pub(super) fn numpy(self) -> Option<String> {
        self.facts().kind.map(|kind| format!("{kind}{}", self.bytes()))
    }

    pub(super) fn from_numpy(text: &str) -> Option<Self> {
        Self::find(|facts| facts.element.numpy().is_some_and(|own| own == text))
    }

    /// What reads one as a double, if it is a real number that Rust knows.
    pub(super) fn widener(self) -> Option<fn(&[u8]) -> f64> {
        macro_rules! widen {
            ($type:ty, $convert:expr) => {
                |bytes| {
                    $convert(<$type>::from_le_bytes(bytes.try_into().expect("it is one element")))
                }
            };
        }
        Some(match self {
            Self::Bool | Self::U8 => widen!(u8, f64::from),
            Self::I8 => widen!(i8, f64::from),
            Self::I16 => widen!(i16, f64::from),
            Self::I32 => widen!(i32, f64::from),
            Self::I64 => widen!(i64, |value| value as f64),
            Self::U16 => widen!(u16, f64::from),
            Self::U32 => widen!(u32, f64::from),
            Self::U64 => widen!(u64, |value| value as f64),
            Self::F16 => widen!(f16, f64::from),
            Self::Bf16 => widen!(bf16, f64::from),
            Self::F32 => widen!(f32, f64::from),
            Self::F64 => widen!(f64, f64::from),
            Self::F8E4m3 | Self::F8E5m2 | Self::C64 | Self::C128 => return None,
        })
    }
}

impl std::fmt::Display for Element {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.facts().name)
    }
}

#[test]
fn each_has_its_own_facts_and_the_name_that_safetensors_gives_it() {
    for Facts { element, code, .. } in &FACTS {
        assert_eq!((element.code(), Element::from_code(*code)), (*code, Some(*element)));
    }
    let names = serde_json::to_string(&[Element::F8E4m3, Element::Bf16, Element::Bool]).unwrap();
    assert_eq!(names, r#"["F8_E4M3","BF16","BOOL"]"#);
}
