package imageref

import (
	"regexp"
	"strings"
)

var (
	ecrPattern       = regexp.MustCompile(`^\d{12}\.dkr[.-](ecr|ecr-fips)\.([a-z]+(?:-[a-z]+)+-\d+)\.(amazonaws\.(?:com|com\.cn|eu)|on\.aws)$`)
	accessKeyPattern = regexp.MustCompile(`^A[KS]IA[A-Z0-9]{16}$`)
)

// GoogleKeyUser is the username with which Google's registries take a service account's key file as the password.
const GoogleKeyUser = "_json_key"

// ECR is one of Amazon's private registries.
type ECR struct {
	Region string
	// API is the host that gives the registry's passwords.
	API string
}

// ParseECR reports whether a result of ParseRegistry is in ECR. Only the region comes from the name
// into API, so no name can lead to a server that is not Amazon's.
func ParseECR(registry string) (ECR, bool) {
	m := ecrPattern.FindStringSubmatch(registry)
	if m == nil {
		return ECR{}, false
	}
	service, region, domain := m[1], m[2], m[3]
	if domain == "on.aws" { // the names that have IPv6 addresses too
		return ECR{region, service + "." + region + ".api.aws"}, true
	}
	return ECR{region, "api." + service + "." + region + "." + domain}, true
}

// IsAccessKeyID reports whether a username is the ID of an AWS access key.
func IsAccessKeyID(username string) bool { return accessKeyPattern.MatchString(username) }

// IsGoogle reports whether a result of ParseRegistry is in Artifact Registry.
func IsGoogle(registry string) bool {
	return strings.HasSuffix("."+registry, ".gcr.io") || strings.HasSuffix(registry, ".pkg.dev")
}

// TokenAdvice says what to use instead, if the username's password is a cloud's token, which
// expires and cannot be renewed. Otherwise it is empty.
func TokenAdvice(registry, username string) string {
	if _, ok := ParseECR(registry); ok && username == "AWS" {
		return "ECR's passwords expire after 12 hours; use an access key's ID as the username and its secret as the password, and Warren renews them"
	}
	if IsGoogle(registry) && username != "" && !strings.HasPrefix(username, GoogleKeyUser) {
		return "Google's access tokens expire after an hour; use " + GoogleKeyUser + " as the username and a service account's key file as the password, and Warren renews them"
	}
	return ""
}
