//! Reduces the compiler's assembly to what matters to a NIC: stores, barriers and branches.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step<'t> {
    /// A store of this many bytes, and not to the stack.
    Store(usize),
    /// Barrier A.
    Barrier,
    /// Barrier B or C.
    Flush,
    /// One instruction that serves as A, B or C.
    AnyBarrier,
    /// What stands in for C after a copy to a register of one thread.
    WholeLines,
    Call(&'t str),
    Label(&'t str),
    Branch(&'t str),
    Jump(&'t str),
    Return,
    Other,
}

/// Takes an instruction's name and its operands.
pub type Decoder = for<'t> fn(&'t str, &'t str) -> Step<'t>;

/// In Intel's syntax.
#[cfg(target_arch = "x86_64")]
pub fn x86_64<'t>(name: &'t str, operands: &'t str) -> Step<'t> {
    let (first, _) = operands.split_once(',').unwrap_or_default();
    let stores = name.contains("mov") && !first.contains("[rsp");
    match (name, first.split_once(" ptr ").map(|(width, _)| width)) {
        // On this CPU barrier A is an empty block of inline assembly.
        ("#APP#NO_APP", _) => Step::Barrier,
        ("sfence", _) => Step::Flush,
        ("# whole lines", _) => Step::WholeLines,
        (_, Some("dword")) if stores => Step::Store(4),
        (_, Some("qword")) if stores => Step::Store(8),
        (_, Some("xmmword")) if stores => Step::Store(16),
        ("call", _) => Step::Call(operands),
        ("jmp", _) => Step::Jump(operands),
        ("ret" | "ud2", _) => Step::Return,
        _ if name.starts_with('j') => Step::Branch(operands),
        _ => Step::Other,
    }
}

pub fn aarch64<'t>(name: &'t str, operands: &'t str) -> Step<'t> {
    let stores = name.starts_with("st") && !operands.contains("[sp") && !operands.contains("[x29");
    match (name, operands.as_bytes()) {
        ("dmb", b"oshst") => Step::AnyBarrier,
        ("hint", b"#6") | ("dgh", _) => Step::WholeLines,
        ("st4", _) if stores => Step::Store(64),
        ("str" | "stur", [b'w', ..]) if stores => Step::Store(4),
        (_, [b'x' | b'd', ..]) if stores => Step::Store(8),
        (_, [b'q', ..]) if stores => Step::Store(16),
        ("bl" | "blr", _) => Step::Call(operands),
        ("b", _) => Step::Jump(operands),
        ("ret" | "brk", _) => Step::Return,
        _ if ["b.", "cb", "tb"].iter().any(|it| name.starts_with(it)) => {
            Step::Branch(operands.rsplit(' ').next().unwrap())
        }
        _ => Step::Other,
    }
}

pub fn steps_of<'t>(function: &str, text: &'t str, decode: Decoder) -> Vec<Step<'t>> {
    let (_, rest) = text.split_once(&format!("\n{function}:\n")).unwrap();
    let (body, _) = rest.split_once(".Lfunc_end").unwrap();
    let lines: Vec<_> = body
        .lines()
        .map(str::trim)
        .filter(|it| !it.is_empty())
        .collect();
    let step = |(nth, &line): (usize, &&'t str)| match line.strip_suffix(':') {
        Some(label) => Step::Label(label),
        None if line == "#APP" && lines[nth + 1] == "#NO_APP" => decode("#APP#NO_APP", ""),
        None => {
            let (name, operands) = line.split_once('\t').unwrap_or((line, ""));
            decode(name, operands)
        }
    };
    lines.iter().enumerate().map(step).collect()
}
