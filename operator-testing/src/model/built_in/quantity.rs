//! The form in which the API server stores a quantity.

/// The suffixes for the powers of 1,000, from a billionth upwards.
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
/// The suffixes for the powers of 1,024.
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

const BILLION: u128 = 1_000_000_000;

/// Writes a quantity as a whole number with the largest suffix of its own family, so `0.5` is `500m` and `1024Mi` is
/// `1Gi`. Returns `None` if `text` is no quantity.
pub(in crate::model) fn canonical(text: &str) -> Option<String> {
    let unsigned = text.trim().strip_prefix(['-', '+']).unwrap_or(text.trim());
    let (number, suffix) = unsigned
        .split_at(unsigned.find(|letter: char| !matches!(letter, '0'..='9' | '.')).unwrap_or(unsigned.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let binary = BINARY.iter().skip(1).position(|known| *known == suffix).map(|power| power as u32 + 1);
    let decimal = DECIMAL.iter().position(|known| *known == suffix).map(|power| power as i32 * 3 - 9);
    let exponent = decimal.or(binary.map(|_| 0)).or_else(|| suffix.strip_prefix(['e', 'E'])?.parse().ok())?;

    let digits =
        format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(1024u128.pow(binary.unwrap_or(0)))?;
    let shift = exponent.checked_add(9 - fraction.len() as i32)?;
    let scale = 10u128.checked_pow(shift.unsigned_abs())?;
    let billionths = if shift < 0 { digits.div_ceil(scale) } else { digits.checked_mul(scale)? };
    let is_binary = binary.is_some() && billionths % BILLION == 0 && billionths / BILLION >= 1024;
    let (mut mantissa, base, suffixes) =
        if is_binary { (billionths / BILLION, 1024, &BINARY[..]) } else { (billionths, 1000, &DECIMAL[..]) };
    let mut power = 0;
    while mantissa % base == 0 && power + 1 < suffixes.len() {
        (mantissa, power) = (mantissa / base, power + 1);
    }
    let sign = if text.trim().starts_with('-') { "-" } else { "" };
    Some(match (mantissa, suffixes[power]) {
        (0, _) => "0".into(),
        (_, suffix) if suffix.is_empty() || decimal.is_some() || binary.is_some() => {
            format!("{sign}{mantissa}{suffix}")
        }
        _ => format!("{sign}{mantissa}e{}", power as i32 * 3 - 9),
    })
}
