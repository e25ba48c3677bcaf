//! Reading one of ringbell's C headers: its declarations, and the comments over them.

#[derive(Clone, Debug, Default)]
pub struct Item {
    pub name: String,
    /// Its comment, without the slashes. Calls with no blank line between them share one.
    pub comment: String,
    pub code: String,
}

#[derive(Default)]
pub struct Header {
    pub name: String,
    /// The comment at the top.
    pub preface: String,
    pub calls: Vec<Item>,
    /// Structs and enums whose members the header shows.
    pub types: Vec<Item>,
    pub constants: Vec<Item>,
}

pub fn identifiers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_ascii_alphanumeric() && it != '_')
}

fn name_in(code: &str) -> Option<&str> {
    identifiers(code).filter(|it| !it.is_empty()).last()
}

impl Header {
    pub fn parse(name: &str, text: &str) -> Self {
        let (top, rest) = text.split_once("*/").unwrap_or(("", text));
        let top = top.lines().skip(1).filter(|line| !line.contains("SPDX"));
        let top = top.map(|line| line.get(3..).unwrap_or_default().to_owned() + "\n");
        let mut header = Self {
            name: name.into(),
            preface: top.collect(),
            ..Default::default()
        };
        let (mut comment, mut lines) = (String::new(), rest.lines());
        let mut is_in_comment = false;
        while let Some(line) = lines.next() {
            let was_in_comment = std::mem::replace(&mut is_in_comment, line.starts_with("//"));
            // The lines from this one to the first that `ends` the declaration.
            let mut through = |ends: fn(&str) -> bool| {
                let mut code = line.to_owned();
                while !ends(code.lines().last().unwrap_or_default())
                    && let Some(next) = lines.next()
                {
                    code = code + "\n" + next;
                }
                code
            };
            if let Some(text) = line.strip_prefix("//") {
                if !was_in_comment {
                    comment.clear();
                }
                comment = comment + text.strip_prefix(' ').unwrap_or(text) + "\n";
            } else if line.is_empty() {
                comment.clear();
            } else if line.starts_with("RINGBELL_API") {
                let code = through(|it| it.ends_with(';'));
                header.add_call(&code["RINGBELL_API".len()..], &comment);
            } else if line.starts_with("static inline") {
                let code = through(|it| it == "}");
                let (declaration, _) = code.split_once("\n{").unwrap_or_default();
                header.add_call(&format!("{declaration};"), &comment);
            } else if line.starts_with("typedef") && line.ends_with('{') {
                let code = through(|it| it.starts_with('}'));
                header.types.push(Item {
                    name: name_in(&code).unwrap_or_default().into(),
                    comment: comment.clone(),
                    code,
                });
            } else if let Some(definition) = line.strip_prefix("#define ")
                && !comment.is_empty()
            {
                header.constants.push(Item {
                    name: identifiers(definition).next().unwrap_or_default().into(),
                    comment: comment.clone(),
                    code: line.into(),
                });
            }
        }
        header
    }

    fn add_call(&mut self, code: &str, comment: &str) {
        let name = code.split('(').next().and_then(name_in).unwrap_or_default();
        // Such names are the header's own. A program calls the latter by librdmacm's.
        if !name.ends_with('_') && !name.starts_with("ringbell_rdma_") {
            self.calls.push(Item {
                name: name.into(),
                comment: comment.into(),
                code: code.trim().into(),
            });
        }
    }
}
