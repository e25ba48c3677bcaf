//! Taking all that identifies a machine out of text.

use std::net::{IpAddr, SocketAddr};

const REMOVED: &str = "[removed]";

/// An IP address or a GID, a MAC or a GUID, or a name that udev has made from one.
fn is_address(word: &str) -> bool {
    let is_hex = |it: &str| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_hexdigit());
    let mut runs = word.split(|it: char| !it.is_ascii_hexdigit());
    word.parse::<IpAddr>().is_ok()
        || word.parse::<SocketAddr>().is_ok()
        || word.split(':').count() >= 4 && word.split(':').all(is_hex)
        || runs.any(|run| run.len() >= 12 && run.bytes().any(|byte| byte.is_ascii_digit()))
}

/// Applies `change` to each longest run of characters that are `inside` a word.
fn each_word(text: &str, inside: fn(char) -> bool, mut change: impl FnMut(&str) -> bool) -> String {
    let mut out = String::new();
    for piece in text.split_inclusive(|it| !inside(it)) {
        let mut word = piece.trim_end_matches(|it| !inside(it) || it == '.');
        // A colon at the end is the sentence's, unless it completes an address.
        while word.ends_with(':') && word.parse::<IpAddr>().is_err() {
            word = &word[..word.len() - 1];
        }
        out += if !word.is_empty() && change(word) {
            REMOVED
        } else {
            word
        };
        out += &piece[word.len()..];
    }
    out
}

pub fn redact(text: &str, host: &str) -> String {
    let short = host.split('.').next().unwrap_or(host);
    let in_name = |it: char| it.is_alphanumeric() || ['.', '-', '_'].contains(&it);
    let text = each_word(text, in_name, |word| {
        word.split('.')
            .next()
            .is_some_and(|it| it.eq_ignore_ascii_case(short))
    });
    let mut follows_lid = false;
    let in_address = |it: char| it.is_ascii_alphanumeric() || ['.', ':'].contains(&it);
    each_word(&text, in_address, |word| {
        let is_lid = follows_lid && word.starts_with(|it: char| it.is_ascii_digit());
        follows_lid = word == "LID";
        is_lid || is_address(word)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_addresses_and_guids_go() {
        for word in [
            "192.0.2.1",
            "192.0.2.1:18515",
            "fe80::2:c903:0:1",
            "2001:db8::",
            "::ffff:192.0.2.1",
            "0002:c903:0000:0001",
            "52:54:00:c0:fe:12",
            "0x0002c90300000001",
            "rocex525400c0fe12",
            "gpu-17",
            "GPU-17.example.org",
        ] {
            for (before, after) in [("", ""), ("to ", ". Next"), ("[", "], é"), ("at ", ": no")] {
                let text = redact(&format!("{before}{word}{after}"), "gpu-17.example.org");
                assert_eq!(text, format!("{before}{REMOVED}{after}"), "{word}");
            }
        }
        assert_eq!(redact("LID 17, MTU 4096", "a"), "LID [removed], MTU 4096");
    }

    #[test]
    fn versions_and_figures_stay() {
        let text = "libmlx5.so.1.22.44.0, firmware 28.39.1002, Linux 6.1.0-59-amd64, 0000:3b:00.0: \
                    65536 12345.678901 P_Key 0xffff gpu-170 has no LID: check std::io\n";
        assert_eq!(redact(text, "gpu-17"), text);
    }
}
