//! Runs a program's `mesh_plan`, and answers its calls.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::{CStr, c_char};

use anyhow::{Context, Result};
use meshd_client::port::Spec;

use super::Inputs;
use super::field::FieldPlan;
use super::program::Program;
use super::records::MAX_DIMENSIONS;
use super::settings::{Inquiry, Settings};
use crate::programs::arrays::{Array, Element, Layout};

/// `MESH_PLANNER_SIGNATURE`
const SIGNATURE: u64 = u64::from_be_bytes(*b"mesh pln");
/// `MESH_ANY_TYPE`
const ANY_TYPE: u32 = 0x1f_ffff;
/// How many of the inputs' names a refusal lists.
const NAMES_SHOWN: usize = 8;

pub(super) struct Answers {
    pub needs: Needs,
    /// Those that it asked for and was given.
    pub settings: Vec<(String, String)>,
    pub constants: Vec<u64>,
    pub unasked_ports: Vec<String>,
    /// By the index in `mesh_array`.
    pub used_inputs: Vec<UsedInput>,
    pub field: Option<FieldPlan>,
}

pub(super) struct UsedInput {
    pub array: Array,
    pub is_shared: bool,
}

pub(super) fn ask(
    program: &Program,
    inputs: Inputs<'_>,
    ports: &[Spec],
    settings: &Settings,
) -> Result<Answers> {
    let mut planner = Planner {
        input: inputs.table.values.as_ptr(),
        rows: inputs.table.rows,
        columns: inputs.table.columns,
        needs: Needs::default(),
        setting: Planner::setting,
        real_setting: Planner::real_setting,
        refuse: Planner::refuse,
        allocate_constants: Planner::allocate_constants,
        port: Planner::port,
        signature: SIGNATURE,
        calls: &Calls { input, has_input, field },
        inputs,
        field: None,
        used_inputs: Vec::new(),
        ports,
        unasked_ports: ports.iter().map(|port| port.name.clone()).collect(),
        inquiry: Inquiry::new(settings),
        constants: Vec::new(),
    };
    // SAFETY: the inputs have the shapes that the planner states, and outlive the call.
    unsafe { (program.cpu.plan)(&mut planner) };
    let Planner { needs, inquiry, constants, unasked_ports, used_inputs, field, .. } = planner;
    Ok(Answers {
        needs,
        settings: inquiry.finish(&program.name)?,
        constants,
        unasked_ports,
        used_inputs,
        field,
    })
}

/// What a program asks for. The fields are those in `mesh_planner`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Needs {
    pub operation: usize,
    pub part_bytes: usize,
    pub result_bytes: usize,
    pub state_bytes: usize,
    pub scratch_bytes: usize,
    pub bank_bytes: usize,
    pub output_rows: usize,
    pub output_columns: usize,
    pub live: usize,
}

/// `mesh_port`
#[repr(C)]
struct PlannedPort {
    index: u32,
    bytes: u32,
    slots: u32,
}

/// `mesh_array`
#[derive(Default)]
#[repr(C)]
struct PlannedArray {
    data: usize,
    rows: usize,
    columns: usize,
    row_bytes: usize,
    element: u32,
    dimensions: u32,
    shape: [usize; MAX_DIMENSIONS],
    index: u32,
    sharing: u32,
}

/// `mesh_plan_calls` in kernels/runtime/plan.h.
#[repr(C)]
struct Calls {
    input: unsafe extern "C" fn(&mut Planner<'_>, Text, u32, u32, &mut PlannedArray),
    has_input: unsafe extern "C" fn(&mut Planner<'_>, Text) -> bool,
    field: unsafe extern "C" fn(&mut Planner<'_>, Text, u32, u32, &mut PlannedArray),
}

/// `mesh_planner` in kernels/mesh.h, and after it what the callbacks need.
#[repr(C)]
pub(super) struct Planner<'a> {
    input: *const f64,
    rows: usize,
    columns: usize,
    needs: Needs,
    setting: unsafe extern "C" fn(&mut Self, Text, Text, i64, i64, i64) -> i64,
    real_setting: unsafe extern "C" fn(&mut Self, Text, Text, f64, f64, f64) -> f64,
    refuse: unsafe extern "C" fn(&mut Self, Text),
    allocate_constants: extern "C" fn(&mut Self, usize) -> *mut u64,
    port: unsafe extern "C" fn(&mut Self, Text, u32) -> PlannedPort,
    signature: u64,
    calls: &'static Calls,

    inputs: Inputs<'a>,
    field: Option<FieldPlan>,
    used_inputs: Vec<UsedInput>,
    ports: &'a [Spec],
    unasked_ports: Vec<String>,
    inquiry: Inquiry<'a>,
    constants: Vec<u64>,
}

/// A C string from the program. Whoever is given one may read it during that call.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn read(&self) -> Cow<'_, str> {
        // SAFETY: only a plan makes a `Text`, and mesh.h asks it for a string.
        unsafe { CStr::from_ptr(self.0) }.to_string_lossy()
    }
}

impl Planner<'_> {
    extern "C" fn setting(
        &mut self,
        name: Text,
        meaning: Text,
        usual: i64,
        least: i64,
        most: i64,
    ) -> i64 {
        self.inquiry.number([&name.read(), &meaning.read(), "a whole number"], usual, least..=most)
    }

    extern "C" fn real_setting(
        &mut self,
        name: Text,
        meaning: Text,
        usual: f64,
        least: f64,
        most: f64,
    ) -> f64 {
        self.inquiry.number([&name.read(), &meaning.read(), "a number"], usual, least..=most)
    }

    extern "C" fn refuse(&mut self, reason: Text) {
        self.inquiry.refusal.get_or_insert(reason.read().into());
    }

    extern "C" fn allocate_constants(&mut self, bytes: usize) -> *mut u64 {
        self.constants = vec![0; bytes.div_ceil(8)];
        self.constants.as_mut_ptr()
    }

    extern "C" fn port(&mut self, name: Text, direction: u32) -> PlannedPort {
        let (name, is_out) = (name.read(), direction != 0);
        let found =
            (0..).zip(self.ports).find(|(_, port)| port.name == name && port.is_out == is_out);
        let Some((index, Spec { shape, .. })) = found else {
            let way = if is_out { "out" } else { "in" };
            self.inquiry
                .refusal
                .get_or_insert(format!("it must be started with --port {way}:{name}:SIZE"));
            return PlannedPort { index: 0, bytes: 8, slots: 2 };
        };
        self.unasked_ports.retain(|unasked| *unasked != name);
        let [bytes, slots] =
            [shape.record_len, shape.slots].map(|it| it.try_into().unwrap_or(u32::MAX));
        PlannedPort { index, bytes, slots }
    }
}

extern "C" fn has_input(planner: &mut Planner<'_>, name: Text) -> bool {
    planner.inputs.arrays.iter().any(|array| array.name == name.read())
}

extern "C" fn input(
    planner: &mut Planner<'_>,
    name: Text,
    element: u32,
    sharing: u32,
    found: &mut PlannedArray,
) {
    let array = match find_input(planner.inputs.arrays, &name.read(), element) {
        Ok(array) => array,
        Err(reason) => {
            planner.inquiry.refusal.get_or_insert(reason);
            return;
        }
    };
    *found = PlannedArray {
        index: planner.used_inputs.len().try_into().expect("a plan asks for fewer"),
        sharing: (sharing != 0).into(),
        data: planner.inputs.bytes_of(array).as_ptr().expose_provenance(),
        ..PlannedArray::of(&array.layout)
    };
    planner.used_inputs.push(UsedInput { array: array.clone(), is_shared: sharing != 0 });
}

extern "C" fn field(
    planner: &mut Planner<'_>,
    name: Text,
    element: u32,
    halo: u32,
    field: &mut PlannedArray,
) {
    let planned = if name.0.is_null() {
        let element =
            Element::from_code(element).context("it has no valid type: give one such as MESH_F32");
        let layout =
            element.and_then(|element| Layout::new(element, vec![field.rows, field.columns]));
        layout.map(|layout| (layout, None)).map_err(|error| format!("its field is wrong: {error}"))
    } else {
        let found = find_input(planner.inputs.arrays, &name.read(), element);
        found.map(|array| (array.layout.clone(), Some(array.clone())))
    };
    let refusal = match planned {
        _ if planner.field.is_some() => {
            "it plans two fields: make them one, with more columns".into()
        }
        Ok((layout, _)) if layout.bytes() == 0 => {
            "its field is empty: give it a row and a column".into()
        }
        Ok((layout, start)) => {
            let data = start
                .as_ref()
                .map_or(0, |it| planner.inputs.bytes_of(it).as_ptr().expose_provenance());
            *field = PlannedArray { data, ..PlannedArray::of(&layout) };
            planner.field = Some(FieldPlan { layout, halo: halo as usize, start });
            return;
        }
        Err(refusal) => refusal,
    };
    planner.inquiry.refusal.get_or_insert(refusal);
}

impl PlannedArray {
    fn of(layout: &Layout) -> Self {
        Self {
            rows: layout.rows(),
            columns: layout.columns(),
            row_bytes: layout.row_bytes(),
            element: layout.element.code(),
            dimensions: layout.shape.len().try_into().expect("it is within MAX_DIMENSIONS"),
            shape: std::array::from_fn(|at| layout.shape.get(at).copied().unwrap_or(0)),
            ..Self::default()
        }
    }
}

fn find_input<'a>(arrays: &'a [Array], name: &str, element: u32) -> Result<&'a Array, String> {
    let Some(array) = arrays.iter().find(|array| array.name == name) else {
        let names: Vec<_> = arrays.iter().take(NAMES_SHOWN).map(|it| it.name.as_str()).collect();
        let given = match arrays.len() {
            0 => String::new(),
            1..=NAMES_SHOWN => format!(", and has only {}", names.join(", ")),
            _ => format!(", and has {} and more", names.join(", ")),
        };
        return Err(format!("it needs an input called {name}{given}: add --input {name}=FILE"));
    };
    let given = array.layout.element;
    match Element::from_code(element) {
        _ if element == ANY_TYPE || element == given.code() => Ok(array),
        Some(wanted) => Err(format!(
            "its input {name} holds {given}, and must hold {wanted}: save it so, in .npy or .safetensors"
        )),
        None => Err(format!(
            "it asks for its input {name} with no valid type: give one such as MESH_F32"
        )),
    }
}
