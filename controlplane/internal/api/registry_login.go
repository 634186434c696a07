package api

import (
	"encoding/json"
	"strings"

	"github.com/warren-vm/warren/controlplane/client"
	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// maxCredentialsBytes leaves room for a cloud's token, or for the key file of a service account.
const maxCredentialsBytes = 16 << 10

// checkCredentials refuses what cannot log in to the registry.
func checkCredentials(registry string, c client.RegistryCredentials) error {
	_, isECR := imageref.ParseECR(registry)
	isAccessKey := imageref.IsAccessKeyID(c.Username)
	switch {
	case len(c.Username)+len(c.Password)+len(c.IdentityToken) > maxCredentialsBytes:
		return invalidf("the registry's credentials are longer than %d bytes", maxCredentialsBytes)
	case (c.IdentityToken == "" || isAccessKey) && (c.Username == "" || c.Password == ""):
		return invalidf("a registry's credentials need a username and a password, or an identity_token")
	case strings.Contains(c.Username, ":"):
		return invalidf(`a registry's username cannot hold ":"`)
	case isAccessKey && !isECR: // the registry would be sent the key's secret
		return invalidf("an AWS access key logs in only to ECR, at ACCOUNT.dkr.ecr.REGION.amazonaws.com, and not to %s", registry)
	case isAccessKey && strings.HasPrefix(c.Username, "ASIA"):
		return invalidf(`the access key is a temporary one; use an IAM user's, whose ID begins with AKIA, or the username "AWS" with ECR's own password`)
	case isECR && !isAccessKey && c.Username != "AWS":
		return invalidf(`the username for ECR is an access key's ID, or "AWS" with ECR's own password`)
	case imageref.IsGoogle(registry) && c.Username == imageref.GoogleKeyUser && !isServiceAccountKey(c.Password):
		return invalidf("the password of %s must be the whole JSON key file of a service account", imageref.GoogleKeyUser)
	}
	return nil
}

func isServiceAccountKey(text string) bool {
	var file struct {
		PrivateKey string `json:"private_key"`
	}
	return json.Unmarshal([]byte(text), &file) == nil && file.PrivateKey != ""
}

// e2bLogin reads a build's fromImageRegistry, which is the login for its image.
func e2bLogin(image string, data json.RawMessage) (*hostrpc.RegistryLogin, error) {
	if data == nil {
		return nil, nil
	}
	var given struct{ Type, Username, Password, AWSAccessKeyID, AWSSecretAccessKey, AWSRegion, ServiceAccountJSON string }
	if err := json.Unmarshal(data, &given); err != nil {
		return nil, invalidf("fromImageRegistry must be an object of strings, with a type")
	}
	ref, err := imageref.Parse(image)
	if err != nil {
		return nil, invalidf("fromImage: %v", err)
	}
	login := client.RegistryCredentials{Username: given.Username, Password: given.Password}
	switch given.Type {
	case "registry":
	case "gcp":
		login = client.RegistryCredentials{Username: imageref.GoogleKeyUser, Password: given.ServiceAccountJSON}
	case "aws":
		login = client.RegistryCredentials{Username: given.AWSAccessKeyID, Password: given.AWSSecretAccessKey}
		if ecr, ok := imageref.ParseECR(ref.Registry); !ok || ecr.Region != given.AWSRegion {
			return nil, invalidf("%s is not a registry of ECR in the awsRegion %.100q", ref.Registry, given.AWSRegion)
		}
	default:
		return nil, invalidf(`fromImageRegistry has the type %.100q, and must have "registry", "aws" or "gcp"`, given.Type)
	}
	return (*hostrpc.RegistryLogin)(&login), checkCredentials(ref.Registry, login)
}
