//! Operands and types. Every register is 64 raw bits in C, and an instruction's type gives them meaning.

/// One of PTX's types. kernel.h defines each under its own name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Type {
    /// `b`, `u`, `s`, `f` or `p`.
    pub kind: char,
    pub bits: u32,
}

impl Type {
    pub(crate) fn parse(name: &str) -> Option<Self> {
        if name == "pred" {
            return Some(Self { kind: 'p', bits: 1 });
        }
        let (kind, bits) = (name.chars().next()?, name.get(1..)?.parse().ok()?);
        matches!((kind, bits), ('b' | 'u' | 's', 8 | 16 | 32 | 64) | ('f', 32 | 64))
            .then_some(Self { kind, bits })
    }

    pub(crate) fn is_float(self) -> bool {
        self.kind == 'f'
    }

    /// The operand's value as this type.
    pub(crate) fn read(self, operand: &str) -> String {
        let bits = raw(operand);
        if self.is_float() { format!("as_{self}({bits})") } else { format!("({self}){bits}") }
    }

    /// The statement that puts a value of this type into a register.
    pub(crate) fn write(self, register: &str, value: &str) -> String {
        let convert = if self.is_float() { format!("bits_of_{self}") } else { format!("({self})") };
        format!("{} = {convert}({value});", identifier(register))
    }
}

impl std::fmt::Display for Type {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.kind, self.bits)
    }
}

/// The C name of a register, label, parameter or variable.
pub(crate) fn identifier(name: &str) -> String {
    format!("x{}", name.replace(['%', '$', '.'], "_"))
}

/// The bits of a register or a constant, or the address of a variable.
pub(crate) fn raw(operand: &str) -> String {
    match operand {
        "%tid.x" => "self->thread".into(),
        "%ntid.x" => "self->threads".into(),
        "%ctaid.x" => "self->block".into(),
        "%nctaid.x" => "self->blocks".into(),
        "%smid" => "self->sm".into(),
        "%globaltimer" => "global_timer(self)".into(),
        _ if operand.starts_with("0f") || operand.starts_with("0d") => {
            format!("0x{}ull", &operand[2..])
        }
        _ if operand.starts_with(|first: char| first.is_ascii_digit() || first == '-') => {
            format!("({}ull)", operand.trim_end_matches('U'))
        }
        _ => format!("(u64){}", identifier(operand)),
    }
}

/// Of `[base]` or `[base+offset]`.
pub(crate) fn address(operand: &str) -> Option<String> {
    let terms = operand.strip_prefix('[')?.strip_suffix(']')?.split('+');
    Some(terms.map(raw).collect::<Vec<_>>().join(" + "))
}

/// The members of `{a, b}` or `(a, b)`, or else the operand itself.
pub(crate) fn elements(operand: &str) -> Vec<&str> {
    operand.trim_matches(['{', '}', '(', ')']).split(',').map(str::trim).collect()
}

/// Splits at the commas that are outside any brackets.
pub(crate) fn split(operands: &str) -> Vec<&str> {
    let mut depth = 0;
    let is_boundary = |letter| {
        depth += i32::from(matches!(letter, '{' | '(')) - i32::from(matches!(letter, '}' | ')'));
        letter == ',' && depth == 0
    };
    operands.split(is_boundary).map(str::trim).filter(|operand| !operand.is_empty()).collect()
}
