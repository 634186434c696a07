package pki

import "strings"

// TokenIDLength is the number of hex digits of a join token's SHA-256 that make its ID.
const TokenIDLength = 16

// TokenID returns the ID of a join token, which is no secret. Given an ID, it returns that.
func TokenID(token string) string {
	if !strings.HasPrefix(token, tokenPrefix+"-") {
		return token
	}
	return digest([]byte(token))[:TokenIDLength]
}
