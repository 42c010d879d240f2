//! Remembers what the API server has said about callers, and limits how often it is asked: a pure state machine.
//!
//! Callers that were allowed are kept apart from the others, and their reviews are not limited. So a flood of bad
//! tokens neither loads the API server nor locks a scraper out.

use std::time::{Duration, Instant};

use ring::digest::{SHA256, digest};

use crate::types::{HashMap, TokenBucket};

/// A revoked token or right is honoured for at most this long.
const ALLOWED_FOR: Duration = Duration::from_secs(30);
const REFUSED_FOR: Duration = Duration::from_secs(5);

/// The most tokens that are remembered as allowed, and also as refused.
const MAX_TOKENS: usize = 512;

const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
const REVIEW_BURST: u32 = 50;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct TokenHash(Box<[u8]>);

impl TokenHash {
    pub(super) fn of(token: &str) -> Self {
        Self(digest(&SHA256, token.as_bytes()).as_ref().into())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum CallerVerdict {
    Allowed,
    Unauthenticated,
    /// Holds the caller's user name.
    Forbidden(Box<str>),
}

#[derive(Debug, PartialEq)]
pub(super) enum Recollection {
    Known(CallerVerdict),
    NeedsReview,
    TooManyReviews,
}

/// Each verdict, with the time at which it expires.
type VerdictTable = HashMap<TokenHash, (CallerVerdict, Instant)>;

pub(super) struct CallerVerdicts {
    allowed: VerdictTable,
    refused: VerdictTable,
    reviews: TokenBucket,
}

impl CallerVerdicts {
    pub(super) fn new(now: Instant) -> Self {
        let (allowed, refused) = Default::default();
        Self { allowed, refused, reviews: TokenBucket::new(now, REVIEW_INTERVAL, REVIEW_BURST) }
    }

    pub(super) fn recall(&mut self, now: Instant, token: &TokenHash) -> Recollection {
        match self.allowed.get(token).or_else(|| self.refused.get(token)) {
            Some((verdict, expiry)) if now < *expiry => Recollection::Known(verdict.clone()),
            Some((CallerVerdict::Allowed, _)) => Recollection::NeedsReview,
            _ if !self.reviews.wait(now).is_zero() => Recollection::TooManyReviews,
            _ => {
                self.reviews.take(now);
                Recollection::NeedsReview
            }
        }
    }

    /// `asked` is when the review began.
    pub(super) fn remember(&mut self, asked: Instant, token: TokenHash, verdict: CallerVerdict) {
        self.allowed.remove(&token);
        self.refused.remove(&token);
        let (table, lifetime) = match verdict {
            CallerVerdict::Allowed => (&mut self.allowed, ALLOWED_FOR),
            CallerVerdict::Unauthenticated | CallerVerdict::Forbidden(_) => (&mut self.refused, REFUSED_FOR),
        };
        if table.len() >= MAX_TOKENS {
            let oldest = table.iter().min_by_key(|(_, (_, expiry))| *expiry).map(|(token, _)| token.clone());
            oldest.and_then(|token| table.remove(&token));
        }
        table.insert(token, (verdict, asked + lifetime));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_expires_and_a_refusal_replaces_it() {
        let (start, token) = (Instant::now(), TokenHash::of("a"));
        let mut verdicts = CallerVerdicts::new(start);
        verdicts.remember(start, token.clone(), CallerVerdict::Allowed);
        assert_eq!(
            verdicts.recall(start + ALLOWED_FOR / 2, &token),
            Recollection::Known(CallerVerdict::Allowed)
        );
        assert_eq!(verdicts.recall(start, &TokenHash::of("b")), Recollection::NeedsReview);
        assert_eq!(verdicts.recall(start + ALLOWED_FOR, &token), Recollection::NeedsReview);

        verdicts.remember(start, token.clone(), CallerVerdict::Unauthenticated);
        assert_eq!(verdicts.recall(start, &token), Recollection::Known(CallerVerdict::Unauthenticated));
        assert_eq!(verdicts.recall(start + REFUSED_FOR, &token), Recollection::NeedsReview);
    }

    #[test]
    fn a_flood_of_bad_tokens_is_bounded_and_never_locks_a_known_caller_out() {
        let (start, scraper) = (Instant::now(), TokenHash::of("scraper"));
        let (mut verdicts, mut reviews) = (CallerVerdicts::new(start), 0);
        verdicts.remember(start, scraper.clone(), CallerVerdict::Allowed);
        for number in 0..10_000 {
            let (now, token) = (start + REVIEW_INTERVAL / 10 * number, TokenHash::of(&number.to_string()));
            if verdicts.recall(now, &token) == Recollection::NeedsReview {
                verdicts.remember(now, token, CallerVerdict::Unauthenticated);
                reviews += 1;
            }
            assert_ne!(verdicts.recall(now, &scraper), Recollection::TooManyReviews);
        }
        assert!((1000..=1000 + REVIEW_BURST).contains(&reviews), "{reviews}");
        assert_eq!(verdicts.refused.len(), MAX_TOKENS);
    }
}
