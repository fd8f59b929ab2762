//! Shows that a message comes from someone who has a key, without showing the key.

use hmac::{Hmac, Mac};
use sha2::Sha256;

/// HMAC-SHA256 of several parts. All but the last must have a fixed length, or differ in their first
/// byte, so that two lists of parts never make the same message.
#[derive(Clone)]
pub struct Signer(Hmac<Sha256>);

impl Signer {
    pub fn new(key: &[u8; 32]) -> Signer {
        Signer(Hmac::new_from_slice(key).expect("HMAC takes a key of any length"))
    }

    pub fn sign(&self, parts: &[&[u8]]) -> [u8; 32] {
        self.digest(parts).finalize().into_bytes().into()
    }

    /// Whether `tag` is the start of the parts' signature. Its time tells nothing of the right one.
    pub fn verifies(&self, parts: &[&[u8]], tag: &[u8]) -> bool {
        self.digest(parts).verify_truncated_left(tag).is_ok()
    }

    fn digest(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        parts.iter().fold(self.0.clone(), Mac::chain_update)
    }
}
