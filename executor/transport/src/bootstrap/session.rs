//! How the two ends of a connection prove to each other that they have a key, which neither sends.
//!
//! Each end draws a random challenge. The session's key is an HMAC of both under the shared key, so
//! nothing that was recorded from one connection is of use in another. Requests and replies are then
//! encrypted, because they carry further keys: those of mailboxes, and the id of a growing communicator.

use super::request::Key;
use crate::Signer;
use chacha20poly1305::aead::Aead;
use chacha20poly1305::{ChaCha20Poly1305, KeyInit};
use std::io;

pub(super) type Challenge = [u8; 16];
pub(super) type Proof = [u8; 32];

/// Each end proves itself once and encrypts one message, so its number also serves as the nonce.
#[derive(Clone, Copy)]
pub(super) enum End {
    Caller = 1,
    Listener,
}

pub(super) struct Session(Signer);

impl Session {
    pub fn new(key: &Key, of_caller: &Challenge, of_listener: &Challenge) -> Session {
        Session(Signer::new(&Signer::new(key).sign(&[b"session", of_caller, of_listener])))
    }

    /// The proof also covers `statement`.
    pub fn prove(&self, end: End, statement: &[u8]) -> Proof {
        self.0.sign(&[&[end as u8], statement])
    }

    pub fn is_proved(&self, end: End, statement: &[u8], proof: &Proof) -> bool {
        self.0.verifies(&[&[end as u8], statement], proof)
    }

    pub fn encrypt(&self, from: End, message: &[u8]) -> io::Result<Vec<u8>> {
        let encrypted = self.cipher().encrypt(&[from as u8; 12].into(), message);
        encrypted.map_err(|_| io::ErrorKind::InvalidInput.into())
    }

    /// Fails if the message was changed on its way.
    pub fn decrypt(&self, from: End, message: &[u8]) -> io::Result<Vec<u8>> {
        let decrypted = self.cipher().decrypt(&[from as u8; 12].into(), message);
        decrypted.map_err(|_| io::ErrorKind::InvalidData.into())
    }

    fn cipher(&self) -> ChaCha20Poly1305 {
        ChaCha20Poly1305::new(&self.0.sign(&[b"encryption"]).into())
    }
}
