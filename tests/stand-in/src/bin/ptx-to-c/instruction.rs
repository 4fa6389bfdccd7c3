//! The C for one instruction, with the meaning that NVIDIA's PTX manual gives it.

use crate::operand::{Type, address, elements, identifier, raw};

/// `None` for an instruction, or a form of one, that is not known.
pub(crate) fn translate(opcode: &str, operands: &[&str]) -> Option<String> {
    let words: Vec<_> = opcode.split('.').collect();
    Some(match (&words[..], operands) {
        (["bra"] | ["bra", "uni"], [label]) => format!("goto {};", identifier(label)),
        (["ret" | "exit"], []) => "return;".into(),
        (["trap"], []) => "trap(self);".into(),
        (["bar", "sync"], ["0"]) => "block_barrier(self);".into(),
        (["membar", "gl" | "sys"] | ["fence", "acq_rel" | "sc", "gpu" | "sys"], []) => {
            "fence(self);".into()
        }
        (["call", "uni"], [result, "vprintf", arguments]) => {
            let [format, values] = elements(arguments).try_into().ok()?;
            let [result, format, values] = [elements(result)[0], format, values].map(identifier);
            format!("*(u32 *){result} = print(*(char **){format}, *(char **){values});")
        }
        (["ld", modifiers @ .., name], [to, from]) => {
            access(Type::parse(name)?, modifiers, &address(from)?, to, false)?
        }
        (["st", modifiers @ .., name], [to, from]) => {
            access(Type::parse(name)?, modifiers, &address(to)?, from, true)?
        }
        (["atom", modifiers @ .., verb, name], [to, at, values @ ..]) => {
            let change = atomic(Type::parse(name)?, modifiers, verb, &address(at)?, values)?;
            format!("{} = {change};", identifier(to))
        }
        (["cvta", .., "global" | "local", "u64"], [to, from]) => {
            format!("{} = {};", identifier(to), raw(from))
        }
        (["cvt", rounding @ .., wanted, given], [to, from]) => {
            let (wanted, given) = (Type::parse(wanted)?, Type::parse(given)?);
            wanted.write(to, &convert(rounding, wanted, given, &given.read(from))?)
        }
        (["mov", "b64"], [to, from]) if to.starts_with('{') => {
            let [low, high] = <[_; 2]>::try_from(elements(to)).ok()?.map(identifier);
            format!("{{ u64 both = {}; {low} = (u32)both; {high} = both >> 32; }}", raw(from))
        }
        (["mov", "b64"], [to, from]) if from.starts_with('{') => {
            let [low, high] = <[_; 2]>::try_from(elements(from)).ok()?.map(raw);
            format!("{} = (u32){low} | {high} << 32;", identifier(to))
        }
        (["setp", comparison, name], [to, a, b]) => {
            let ty = Type::parse(name)?;
            let (a, b, test) = (ty.read(a), ty.read(b), compare(comparison, ty)?);
            format!("{{ {ty} a = {a}, b = {b}; {} = {test}; }}", identifier(to))
        }
        ([verb @ .., name], [to, sources @ ..]) => compute(verb, Type::parse(name)?, to, sources)?,
        _ => return None,
    })
}

/// A load or a store, of one register or a vector of them.
fn access(ty: Type, modifiers: &[&str], at: &str, registers: &str, stores: bool) -> Option<String> {
    let (mut order, mut count, mut is_parameter) = ("PLAIN", 1, false);
    for &modifier in modifiers {
        match (modifier, stores) {
            ("param", _) => is_parameter = true,
            ("global" | "local" | "gpu" | "sys", _) => {}
            ("volatile" | "relaxed", _) => order = "RELAXED",
            ("acquire", false) | ("release", true) => order = "ORDERED",
            ("nc", false) => order = "READ_ONLY",
            ("v2", _) => count = 2,
            ("v4", _) => count = 4,
            _ => return None,
        }
    }
    let registers = Some(elements(registers)).filter(|registers| registers.len() == count)?;
    let (unit, bytes) = (Type { kind: 'u', ..ty }, count * ty.bits as usize / 8);
    let mut c = format!("{{ u64 at = {at}; ");
    if !is_parameter {
        let check = if stores { "before_store" } else { "u32 ready = before_load" };
        c += &format!("{check}(self, at, {bytes}, {order}); ");
    }
    let extension = if ty.kind == 's' { ty } else { unit };
    for (index, register) in registers.into_iter().enumerate() {
        let (place, name) = (format!("({unit} *)at + {index}"), identifier(register));
        if stores {
            c += &format!("__atomic_store_n({place}, {}, __ATOMIC_RELEASE); ", raw(register));
        } else {
            c += &format!("{name} = ({extension})__atomic_load_n({place}, __ATOMIC_ACQUIRE); ");
            c += &if is_parameter { String::new() } else { format!("{name}_ready = ready; ") };
        }
    }
    Some(c + "}")
}

/// An expression whose value is what was there before.
fn atomic(ty: Type, modifiers: &[&str], verb: &str, at: &str, values: &[&str]) -> Option<String> {
    if ty.is_float() || !matches!(modifiers, [] | ["global"]) {
        return None;
    }
    let place = format!("({ty} *)before_atomic(self, {at}, {})", ty.bits / 8);
    let values: Vec<_> = values.iter().map(|value| ty.read(value)).collect();
    Some(match (verb, &values[..]) {
        ("add" | "and" | "or" | "xor", [value]) => {
            format!("__sync_fetch_and_{verb}({place}, {value})")
        }
        ("cas", [old, new]) => format!("__sync_val_compare_and_swap({place}, {old}, {new})"),
        _ => return None,
    })
}

fn convert(rounding: &[&str], to: Type, from: Type, value: &str) -> Option<String> {
    let whole = |mode| {
        let modes = [("rzi", "trunc"), ("rni", "rint"), ("rmi", "floor"), ("rpi", "ceil")];
        Some(format!("{}({value})", modes.iter().find(|(name, _)| *name == mode)?.1))
    };
    match (rounding, to.is_float(), from.is_float()) {
        ([], false, false) | (["rn"], true, _) => Some(value.into()),
        ([], true, true) if to.bits > from.bits => Some(value.into()),
        (&[mode], true, true) if to == from => whole(mode),
        (&[mode], false, true) => {
            let for_nan = if to.bits == 64 || from.bits == 64 { 1_u64 << (to.bits - 1) } else { 0 };
            Some(format!("saturate_{to}({}, {for_nan}ull)", whole(mode)?))
        }
        _ => None,
    }
}

/// Of `a` and `b`.
fn compare(comparison: &str, ty: Type) -> Option<String> {
    if let Some(ordered) = comparison.strip_suffix('u').filter(|_| ty.is_float()) {
        return Some(format!("isunordered(a, b) || {}", compare(ordered, ty)?));
    }
    let test = match comparison {
        "eq" => "a == b",
        "ne" => "a < b || a > b",
        "lt" => "a < b",
        "le" => "a <= b",
        "gt" => "a > b",
        "ge" => "a >= b",
        "nan" => "isunordered(a, b)",
        "num" => "!isunordered(a, b)",
        _ => return None,
    };
    Some(test.into())
}

/// Arithmetic that names no rounding is left unknown, since a driver may fuse it.
fn compute(verb: &[&str], ty: Type, to: &str, sources: &[&str]) -> Option<String> {
    let source =
        |index: usize, ty: Type| sources.get(index).map_or(String::new(), |it| ty.read(it));
    let [a, b, c] = [0, 1, 2].map(|index| source(index, ty));
    let amount = |index| source(index, Type { kind: 'u', bits: 32 });
    let (bits, wide) = (ty.bits, Type { bits: 2 * ty.bits, ..ty });
    let value = match (verb, ty.kind, sources.len()) {
        // By their bits, which keeps a NaN as it is.
        (["mov"], 'f', 1) => return compute(verb, Type { kind: 'b', bits }, to, sources),
        (["mov"], _, 1) => a,
        (["selp"], _, 3) => format!("{} ? {a} : {b}", raw(sources[2])),
        (["add"], 'u' | 's', 2) | (["add", "rn"], 'f', 2) => format!("{a} + {b}"),
        (["sub"], 'u' | 's', 2) | (["sub", "rn"], 'f', 2) => format!("{a} - {b}"),
        (["mul", "lo"], 'u' | 's', 2) | (["mul", "rn"], 'f', 2) => format!("{a} * {b}"),
        (["mul", "hi"], 'u' | 's', 2) => format!("({wide}){a} * {b} >> {bits}"),
        (["mul", "wide"], 'u' | 's', 2) => {
            return Some(wide.write(to, &format!("({wide}){a} * {b}")));
        }
        (["mad", "lo"], 'u' | 's', 3) => format!("{a} * {b} + {c}"),
        (["mad", "wide"], 'u' | 's', 3) => {
            return Some(wide.write(to, &format!("({wide}){a} * {b} + {}", source(2, wide))));
        }
        // A GPU gives some value where a CPU would trap.
        (["div"], 'u', 2) => format!("{b} == 0 ? -1 : {a} / {b}"),
        (["rem"], 'u', 2) => format!("{b} == 0 ? -1 : {a} % {b}"),
        (["div"], 's', 2) => format!("{b} == 0 || {b} == -1 ? -{a} : {a} / {b}"),
        (["rem"], 's', 2) => format!("{b} == 0 || {b} == -1 ? 0 : {a} % {b}"),
        (["div", "rn"], 'f', 2) => format!("{a} / {b}"),
        (["rcp", "rn"], 'f', 1) => format!("1 / {a}"),
        (["sqrt", "rn"], 'f', 1) => format!("sqrt({a})"),
        (["fma", "rn"], 'f', 3) => format!("fma({a}, {b}, {c})"),
        (["neg"], 's' | 'f', 1) => format!("-{a}"),
        (["abs"], 's', 1) => format!("{a} < 0 ? -{a} : {a}"),
        (["abs"], 'f', 1) => format!("fabs({a})"),
        (["min"], 'u' | 's', 2) => format!("{a} < {b} ? {a} : {b}"),
        (["max"], 'u' | 's', 2) => format!("{a} > {b} ? {a} : {b}"),
        ([extreme @ ("min" | "max")], 'f', 2) => format!("f{extreme}({a}, {b})"),
        (["and"], 'b' | 'p', 2) => format!("{a} & {b}"),
        (["or"], 'b' | 'p', 2) => format!("{a} | {b}"),
        (["xor"], 'b' | 'p', 2) => format!("{a} ^ {b}"),
        (["not"], 'b', 1) => format!("~{a}"),
        (["not"], 'p', 1) => format!("!{a}"),
        // A long shift loses every bit, where C leaves it undefined.
        (["shl"], 'b', 2) => format!("{n} < {bits} ? {a} << {n} : 0", n = amount(1)),
        (["shr"], 'b' | 'u', 2) => format!("{n} < {bits} ? {a} >> {n} : 0", n = amount(1)),
        (["shr"], 's', 2) => format!("{a} >> ({n} < {bits} ? {n} : {bits} - 1)", n = amount(1)),
        (["popc"], 'b', 1) => format!("__builtin_popcountll({a})"),
        (["clz"], 'b', 1) => format!("{a} ? __builtin_clzll({a}) - (64 - {bits}) : {bits}"),
        (["bfi"], 'b', 4) => format!("insert_bits({a}, {b}, {}, {})", amount(2), amount(3)),
        (["bfe"], 'u', 3) => format!("extract_bits({a}, {}, {})", amount(1), amount(2)),
        _ => return None,
    };
    Some(ty.write(to, &value))
}
