//! Numbers as perftest's command lines have them.

use anyhow::{Context, Result, bail, ensure};
use std::ops::RangeInclusive;

fn integer(text: &str) -> Result<u64> {
    if let Some(digits) = text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        return u64::from_str_radix(digits, 16).context("it is not a hexadecimal number");
    }
    let number = text.parse().context("it is not a whole number")?;
    ensure!(
        number < 8 || !text.starts_with('0'),
        "perftest would read it as octal: leave out the leading 0"
    );
    Ok(number)
}

pub fn number<T: TryFrom<u64>>(range: RangeInclusive<u64>) -> impl Fn(&str) -> Result<T> + Clone {
    move |text| {
        let within = Some(integer(text)?).filter(|it| range.contains(it));
        (within.and_then(|it| it.try_into().ok()))
            .with_context(|| format!("it must be from {} to {}", range.start(), range.end()))
    }
}

pub fn bytes(text: &str) -> Result<u32> {
    let digits = match text.starts_with("0x") {
        true => text,
        false => text.trim_end_matches(char::is_alphabetic),
    };
    let shift = match text[digits.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        other => bail!("`{other}` is no unit: use k, M or G"),
    };
    let size = u128::from(integer(digits)?) << shift;
    ensure!(
        (1..=1 << 30).contains(&size),
        "a message has from 1 byte to 1 GiB"
    );
    Ok(size as u32)
}

pub const MTUS: [u32; 5] = [256, 512, 1024, 2048, 4096];

pub fn mtu(text: &str) -> Result<u32> {
    let mtu = bytes(text)?;
    ensure!(MTUS.contains(&mtu), "choose from {MTUS:?}");
    Ok(mtu)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units() {
        for text in ["4096", "4k", "4K", "4KiB", "4096B", "0x1000"] {
            assert_eq!(bytes(text).unwrap(), 4096);
        }
        assert_eq!(bytes("1GiB").unwrap(), 1 << 30);
        for text in ["", "0", "k", "4x", "-1", "1.5k", "2G", "4194304k", "4é"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn numbers_are_decimal_or_hexadecimal_and_never_octal() {
        let class = number::<u8>(0..=200);
        let read = ["106", "0x6a", "0X6A", "0", "07"].map(|text| class(text).unwrap());
        assert_eq!(read, [106, 106, 106, 0, 7]);
        for (text, cause) in [
            ("010", "octal"),
            ("201", "0 to 200"),
            ("0xg", "hexadecimal"),
        ] {
            assert!(class(text).unwrap_err().to_string().contains(cause));
        }
    }
}
