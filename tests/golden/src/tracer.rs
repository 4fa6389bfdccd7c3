//! Reads a sample, and notes what the reading type asks for at each place in it.
//!
//! JSON alone does not show that a `u32` has become a `u64` or an `Option`, whose values the other
//! release cannot read. Nor does it show which variants exist.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::{Error, Value};

/// Added to every struct, which must ignore it.
const LATER_FIELD: &str = "field_of_a_later_release";
/// A longer tuple is taken for an array, whose items have one type.
const LONGEST_TUPLE: usize = 4;

type Names = &'static [&'static str];

/// A place is a path, in which `?` enters an option and `[]` a list.
#[derive(Default)]
pub(super) struct Trace {
    types: RefCell<BTreeSet<String>>,
    /// For each enum, its variants that have not been read.
    variants: RefCell<BTreeMap<(&'static str, Names), Vec<&'static str>>>,
    /// For the place of each option and list, whether any held something.
    filled: RefCell<BTreeMap<String, bool>>,
}

impl Trace {
    pub(super) fn read<T: DeserializeOwned>(&self, sample: &Value) -> Result<T, Error> {
        T::deserialize(Tracer { value: sample, place: String::new(), trace: self })
    }

    /// A line for each place that held a plain value, with its type.
    pub(super) fn types(&self) -> BTreeSet<String> {
        self.types.borrow().clone()
    }

    /// What the types allow, and no sample has shown.
    pub(super) fn unsampled(&self) -> Vec<String> {
        let (variants, filled) = (self.variants.borrow(), self.filled.borrow());
        let variants = variants.values().flatten().map(|name| format!("the variant {name}"));
        let empty = filled.iter().filter(|(_, is_filled)| !**is_filled);
        variants.chain(empty.map(|(place, _)| format!("a value at {place}"))).collect()
    }
}

struct Tracer<'a> {
    value: &'a Value,
    place: String,
    trace: &'a Trace,
}

impl<'a> Tracer<'a> {
    fn below(&self, step: &str, value: &'a Value) -> Self {
        Self { value, place: format!("{}{step}", self.place), trace: self.trace }
    }

    fn note_type(&self, name: &str) {
        let line = format!("{} {name}", self.place);
        self.trace.types.borrow_mut().insert(line.trim_start().into());
    }

    fn note_filling(&self, step: &str, is_filled: bool) {
        let place = format!("{}{step}", self.place);
        *self.trace.filled.borrow_mut().entry(place).or_default() |= is_filled;
    }

    fn visit_items<V: Visitor<'a>>(
        self,
        step: impl Fn(usize) -> String,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Value::Array(items) = self.value else { return self.value.deserialize_seq(visitor) };
        let items = items.iter().enumerate().map(|(index, item)| self.below(&step(index), item));
        SeqDeserializer::new(items).deserialize_any(visitor)
    }

    /// JSON has the numbers that are a map's keys as strings.
    fn entries(&self) -> Vec<(Value, Self)> {
        let entry = |(key, value): (&String, &'a Value)| match key.parse::<u64>() {
            Ok(number) => (number.into(), self.below("{}", value)),
            Err(_) => (key.as_str().into(), self.below(&format!(".{key}"), value)),
        };
        self.value.as_object().into_iter().flatten().map(entry).collect()
    }
}

impl<'a> IntoDeserializer<'a, Error> for Tracer<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! plain_values {
    ($($method:ident $name:literal),*) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
            self.note_type($name);
            self.value.$method(visitor)
        }
    )*};
}

impl<'a> Deserializer<'a> for Tracer<'a> {
    type Error = Error;

    plain_values!(
        deserialize_bool "bool", deserialize_char "char", deserialize_unit "null",
        deserialize_u8 "u8", deserialize_u16 "u16", deserialize_u32 "u32", deserialize_u64 "u64",
        deserialize_i8 "i8", deserialize_i16 "i16", deserialize_i32 "i32", deserialize_i64 "i64",
        deserialize_f32 "f32", deserialize_f64 "f64",
        deserialize_str "string", deserialize_string "string", deserialize_any "any"
    );

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>> bytes byte_buf identifier unit_struct tuple_struct
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.note_filling("?", !self.value.is_null());
        match self.value {
            Value::Null => visitor.visit_none(),
            value => visitor.visit_some(self.below("?", value)),
        }
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        self.note_filling("[]", self.value.get(0).is_some());
        self.visit_items(|_| "[]".into(), visitor)
    }

    fn deserialize_tuple<V: Visitor<'a>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        let step =
            |index| if len > LONGEST_TUPLE { format!("[{len}]") } else { format!(".{index}") };
        self.visit_items(step, visitor)
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if !self.value.is_object() {
            return self.value.deserialize_map(visitor);
        }
        visitor.visit_map(MapDeserializer::new(self.entries().into_iter()))
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        _: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        if !self.value.is_object() {
            return self.value.deserialize_map(visitor);
        }
        let mut entries = self.entries();
        // The standard library's structs refuse other fields, and will never gain one.
        if self.value.get("nanos").or(self.value.get("nanos_since_epoch")).is_none() {
            entries.push((LATER_FIELD.into(), self.below("", &Value::Null)));
        }
        visitor.visit_map(MapDeserializer::new(entries.into_iter()))
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        name: &'static str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let key = self.value.as_object().and_then(|object| object.keys().next());
        let variant = key.map(String::as_str).or(self.value.as_str());
        // Its other variant is for Windows.
        if name != "OsString" {
            let mut enums = self.trace.variants.borrow_mut();
            let unread = enums.entry((name, variants)).or_insert_with(|| variants.into());
            unread.retain(|&other| Some(other) != variant);
        }
        if key.is_none() {
            self.note_type("variant");
            return self.value.deserialize_enum(name, variants, visitor);
        }
        let entries = MapDeserializer::new(self.entries().into_iter());
        visitor.visit_enum(MapAccessDeserializer::new(entries))
    }
}
