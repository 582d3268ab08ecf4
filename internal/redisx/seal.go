package redisx

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"encoding/base64"
)

// A Vault is the place of one value in Redis. Its name and its AES-GCM key are
// both derived from the database's secret and the value's identity, so Redis
// learns neither, and a value that is corrupt, foreign or moved does not open.
type Vault struct {
	// Name is the Redis key. Names that extend it are in the same cluster slot.
	Name string
	key  [32]byte
}

// NewVault returns the vault of the value identified by id, under prefix.
func NewVault(prefix string, secret, id *[32]byte) Vault {
	var both [64]byte
	copy(both[:], secret[:])
	copy(both[32:], id[:])
	key := sha256.Sum256(both[:])
	digest := sha256.Sum256(key[:])
	name := append(append(make([]byte, 0, 96), prefix...), '{')
	name = base64.RawURLEncoding.AppendEncode(name, digest[:18])
	return Vault{string(append(name, '}')), key}
}

// Seal encrypts and authenticates plain.
func (v *Vault) Seal(plain []byte) []byte { return v.cipher().Seal(nil, nil, plain, nil) }

// Open returns what was sealed, or false.
func (v *Vault) Open(sealed []byte) ([]byte, bool) {
	plain, err := v.cipher().Open(nil, nil, sealed, nil)
	return plain, err == nil
}

func (v *Vault) cipher() cipher.AEAD {
	block, _ := aes.NewCipher(v.key[:])            // fails only on a key's length
	aead, _ := cipher.NewGCMWithRandomNonce(block) // fails only on a block that is not AES
	return aead
}
