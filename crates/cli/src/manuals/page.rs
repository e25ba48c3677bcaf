//! The man page of a C call, and of a header.

use super::header::{Header, Item, identifiers};
use clap_mangen::roff::{Inline, Roff, bold, roman};

struct Page(Roff);

/// Text in which `code` is bold.
fn marked(text: &str) -> Vec<Inline> {
    let parts = text.split('`').enumerate();
    let each = |(nth, part): (usize, &str)| {
        if nth % 2 == 1 {
            bold(part)
        } else {
            roman(part)
        }
    };
    parts.map(each).collect()
}

fn first_sentence(comment: &str) -> String {
    let paragraph = comment.split("\n\n").next().unwrap_or_default();
    let text = paragraph.replace('\n', " ").replace('`', "");
    let sentence = text.split(". ").next().unwrap_or_default();
    sentence.trim().trim_end_matches('.').into()
}

impl Page {
    fn new(name: &str, summary: &str, header: &Header, code: &str) -> Self {
        let (mut roff, version) = (Roff::new(), concat!("ringbell ", env!("CARGO_PKG_VERSION")));
        roff.control("TH", [name, "3", " ", version, "ringbell's C library"]);
        roff.control("nh", []).control("ad", ["l"]);
        let mut page = Self(roff);
        page.section("NAME");
        page.0.text([roman(format!("{name} - {summary}"))]);
        page.section("SYNOPSIS");
        page.code(format!("#include <{}>\n\n{code}", header.name).trim_end());
        page.prose("Compile and link with `pkg-config --cflags --libs ringbell`.");
        page
    }

    fn section(&mut self, title: &str) {
        self.0.control("SH", [title]);
    }

    fn code(&mut self, code: &str) {
        self.0.control("nf", []);
        code.lines().for_each(|line| _ = self.0.text([roman(line)]));
        self.0.control("fi", []);
    }

    /// Paragraphs, `- ` lists and `# ` headings.
    fn prose(&mut self, comment: &str) {
        for block in comment.replace("\n- ", "\n\n- ").split("\n\n") {
            let mut block = block.trim();
            if let Some((heading, rest)) =
                block.strip_prefix("# ").and_then(|it| it.split_once('\n'))
            {
                self.section(&heading.to_uppercase());
                block = rest;
            } else if let Some(rest) = block.strip_prefix("- ") {
                self.0.control("IP", ["\\(bu", "2"]);
                block = rest;
            } else if !block.is_empty() {
                self.0.control("PP", []);
            }
            let words: Vec<_> = block.split_whitespace().collect();
            if !words.is_empty() {
                self.0.text(marked(&words.join(" ")));
            }
        }
    }

    fn definitions<'i>(&mut self, title: &str, items: impl Iterator<Item = &'i Item>) {
        for (nth, item) in items.enumerate() {
            if nth == 0 {
                self.section(title);
            }
            self.0.control("SS", [item.name.as_str()]);
            self.prose(&item.comment);
            self.0.control("PP", []);
            self.code(&item.code);
        }
    }
}

pub fn of_call(header: &Header, call: &Item) -> String {
    let mut page = Page::new(
        &call.name,
        &first_sentence(&call.comment),
        header,
        &call.code,
    );
    page.section("DESCRIPTION");
    page.prose(&call.comment);
    let (returned, parameters) = call.code.split_once('(').unwrap_or_default();
    if identifiers(returned).any(|it| it == "ringbell_result") {
        page.section("RETURN VALUE");
        page.prose("`RINGBELL_OK`, or the cause of the failure, which `ringbell_strerror`(3) puts in words.");
    }
    let names = |text: &str, item: &Item| identifiers(text).any(|it| it == item.name);
    // The list of results is long, and is on the header's page.
    let is_used = |it: &&Item| it.name != "ringbell_result" && names(parameters, it);
    let types: Vec<_> = header.types.iter().filter(is_used).collect();
    let all = (types.iter()).fold(call.comment.clone(), |all, it| all + &it.code);
    page.definitions("TYPES", types.into_iter());
    let constants = header.constants.iter().filter(|it| names(&all, it));
    page.definitions("CONSTANTS", constants);

    page.section("SEE ALSO");
    let others = header
        .calls
        .iter()
        .filter(|it| it.name != call.name && names(&all, it));
    let others = others.map(|it| &it.name).chain([&header.name]);
    let others: Vec<_> = others.map(|name| format!("`{name}`(3)")).collect();
    page.prose(&others.join(", "));
    page.0.render()
}

pub fn of_header(header: &Header) -> String {
    let mut page = Page::new(&header.name, &first_sentence(&header.preface), header, "");
    page.section("DESCRIPTION");
    page.prose(&header.preface);
    page.section("CALLS");
    for call in &header.calls {
        page.0
            .control("TP", [])
            .text([bold(&call.name), roman("(3)")]);
        page.0.text([roman(first_sentence(&call.comment) + ".")]);
    }
    page.definitions("TYPES", header.types.iter());
    page.definitions("CONSTANTS", header.constants.iter());
    page.section("SEE ALSO");
    page.prose("`ringbell`(1)");
    page.0.render()
}
