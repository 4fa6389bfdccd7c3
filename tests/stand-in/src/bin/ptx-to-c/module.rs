//! A whole file: its statements, variables and kernels.

use std::collections::BTreeSet;

use crate::instruction;
use crate::operand::{self, Type, identifier, raw};

/// Directives that end with their line, and change nothing that is executed here.
const REMARKS: [&str; 6] = [".version", ".target", ".address_size", ".maxntid", ".file", ".loc "];

pub(crate) fn translate(ptx: &str) -> Result<String, String> {
    let statements = statements(ptx);
    let mut module = Module { ptx, loaded: loaded_registers(&statements), ..Module::default() };
    for (line, statement) in &statements {
        let c = module.statement(statement);
        module.c += &c.ok_or_else(|| format!("line {line}: cannot execute `{statement}`"))?;
        module.c += "\n";
    }
    let Module { c, kernels, .. } = module;
    Ok(format!("#include \"kernel.h\"\n{c}KERNELS({kernels})\n"))
}

/// Each with the number of its last line. A label or a brace is a statement too.
fn statements(ptx: &str) -> Vec<(usize, String)> {
    let (mut all, mut open) = (Vec::new(), String::new());
    for (number, line) in (1..).zip(ptx.lines()) {
        let line = line.split("//").next().unwrap_or_default().trim();
        if REMARKS.iter().any(|remark| line.starts_with(remark)) {
            continue;
        }
        for letter in line.chars().chain([' ']) {
            let is_scope = open.trim().is_empty() || open.contains(".entry");
            let is_brace = is_scope && matches!(letter, '{' | '}');
            if letter != ';' {
                open.push(letter);
            }
            if letter == ';' || letter == ':' || is_brace {
                all.push((number, open.split_whitespace().collect::<Vec<_>>().join(" ")));
                open.clear();
            }
        }
    }
    all
}

/// Only these can have to wait for host memory.
fn loaded_registers(statements: &[(usize, String)]) -> BTreeSet<&str> {
    let loads = statements.iter().filter_map(|(_, statement)| {
        let (_, instruction) = split_guard(statement);
        instruction.strip_prefix("ld.")?.split_once('[')
    });
    loads.flat_map(|(destinations, _)| registers(destinations)).collect()
}

fn registers(text: &str) -> impl Iterator<Item = &str> {
    let is_boundary = |letter: char| !letter.is_ascii_alphanumeric() && letter != '%';
    text.split(is_boundary).filter(|word| word.starts_with('%'))
}

/// The `%p` or `!%p` of `@%p bra ...`, and the rest.
fn split_guard(statement: &str) -> (Option<&str>, &str) {
    let guarded = statement.strip_prefix('@').and_then(|rest| rest.split_once(' '));
    guarded.map_or((None, statement), |(guard, rest)| (Some(guard), rest))
}

#[derive(Default)]
struct Module<'a> {
    ptx: &'a str,
    loaded: BTreeSet<&'a str>,
    c: String,
    /// The rows of the table of kernels.
    kernels: String,
}

impl Module<'_> {
    fn statement(&mut self, statement: &str) -> Option<String> {
        let words: Vec<_> = statement.split(' ').collect();
        match words[..] {
            ["{" | "}"] => Some(statement.into()),
            [".pragma", ..] | [".extern", ".func", _, _, _, "vprintf", ..] => Some(String::new()),
            [".visible", ".entry", ..] => self.kernel(statement),
            [".reg", _, ref names @ ..] => self.declare_registers(&names.concat()),
            [".local" | ".param", ref declaration @ ..] => Some(variable(declaration)?.c + ";"),
            [".global", ref declaration @ ..] => self.global(declaration),
            _ => match statement.strip_suffix(':') {
                Some(label) => Some(format!("{}:;", identifier(label.trim()))),
                None => self.instruction(statement),
            },
        }
    }

    fn kernel(&mut self, heading: &str) -> Option<String> {
        let (name, rest) = heading.strip_prefix(".visible .entry ")?.split_once('(')?;
        let mut c = format!("static void {}(thread *self, char **parameters) {{", identifier(name));
        let mut lengths = String::new();
        for (index, parameter) in operand::split(rest.split_once(')')?.0).into_iter().enumerate() {
            let words: Vec<_> = parameter.strip_prefix(".param ")?.split(' ').collect();
            let Variable { name, bytes, .. } = variable(&words)?;
            c += &format!(" char *{} = parameters[{index}];", identifier(name));
            lengths += &format!("{bytes}, ");
        }
        self.kernels += &format!("{{{name:?}, {}, {{{lengths}0}}}}, ", identifier(name));
        Some(c)
    }

    /// `%r<3>` stands for `%r0` to `%r2`.
    fn declare_registers(&self, list: &str) -> Option<String> {
        let names: Vec<String> = match list.strip_suffix('>').and_then(|it| it.split_once('<')) {
            Some((stem, count)) => {
                (0..count.parse().ok()?).map(|n: u32| format!("{stem}{n}")).collect()
            }
            None => list.split(',').map(String::from).collect(),
        };
        let declare = |name: &String| match (identifier(name), self.loaded.contains(&**name)) {
            (c, true) => format!("u64 {c}; u32 {c}_ready = 0; "),
            (c, false) => format!("u64 {c}; "),
        };
        Some(names.iter().map(declare).collect())
    }

    fn global(&self, declaration: &[&str]) -> Option<String> {
        let mut halves = declaration.splitn(2, |&word| word == "=");
        let Variable { name, c, .. } = variable(halves.next()?)?;
        // NVRTC leaves dozens that nothing uses.
        if self.ptx.matches(name).count() == 1 {
            return Some(String::new());
        }
        let values = halves.next().map_or("0".into(), <[_]>::concat);
        let values: Vec<_> = operand::elements(&values).into_iter().map(raw).collect();
        Some(format!("GLOBAL {c} = {{{}}};", values.join(", ")))
    }

    fn instruction(&self, statement: &str) -> Option<String> {
        let (guard, instruction) = split_guard(statement);
        let (opcode, operands) = instruction.split_once(' ').unwrap_or((instruction, ""));
        let operands = operand::split(operands);
        let c = instruction::translate(opcode, &operands)?;
        let mut waits = String::new();
        // Sources first, since the destination may be one of them.
        for (index, operand) in operands.iter().enumerate().rev() {
            let is_destination = index == 0 && !operand.starts_with('[');
            for name in registers(operand).filter(|name| self.loaded.contains(name)).map(identifier)
            {
                waits += &if is_destination {
                    format!("{name}_ready = 0; ")
                } else {
                    format!("AWAIT({name}); ")
                };
            }
        }
        Some(match guard.map(|guard| guard.strip_prefix('!').ok_or(guard)) {
            Some(Ok(unless)) => format!("if (!{}) {{ {waits}{c} }}", identifier(unless)),
            Some(Err(when)) => format!("if ({}) {{ {waits}{c} }}", identifier(when)),
            None => waits + &c,
        })
    }
}

struct Variable<'a> {
    name: &'a str,
    bytes: u32,
    /// An array, so that its name is its address as in PTX.
    c: String,
}

/// From the likes of `.align 8 .b8 name[16]` and `.u64 name`.
fn variable<'a>(words: &[&'a str]) -> Option<Variable<'a>> {
    let ([ty, sized] | [".align", _, ty, sized]) = *words else { return None };
    let unit = Type { kind: 'u', ..Type::parse(ty.strip_prefix('.')?)? };
    let (name, count) = match sized.strip_suffix(']').and_then(|it| it.split_once('[')) {
        Some((name, count)) => (name, count.parse().ok()?),
        None => (sized, 1),
    };
    let c = format!("_Alignas(64) {unit} {}[{count}]", identifier(name));
    Some(Variable { name, bytes: count * unit.bits / 8, c })
}
