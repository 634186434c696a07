package registry

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/warren-vm/warren/internal/contract/hostrpc"
	"github.com/warren-vm/warren/internal/contract/imageref"
)

// ecrRefusals words the errors of ECR's API that a team or an operator can mend.
var ecrRefusals = map[string]string{
	"UnrecognizedClientException": "it is unknown or deactivated",
	"InvalidSignatureException":   "its secret is wrong, or else the host's clock is",
	"AccessDeniedException":       "it lacks the permission ecr:GetAuthorizationToken",
}

// askECR trades an access key for a password of the registry.
//
// It makes the one call itself, because the SDK's clients can take an identity or an address from the
// host's environment. The request is under the same address rules as a pull, and follows no redirect.
func (c *Client) askECR(ctx context.Context, ecr imageref.ECR, key hostrpc.RegistryLogin) (password, error) {
	const body = "{}"
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+ecr.API+"/", strings.NewReader(body))
	if err != nil {
		return password{}, err
	}
	req.Header.Set("Content-Type", "application/x-amz-json-1.1")
	req.Header.Set("X-Amz-Target", "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken")
	asked, signer := c.passwords.now(), aws.Credentials{AccessKeyID: key.Username, SecretAccessKey: key.Password}
	if err := v4.NewSigner().SignHTTP(ctx, signer, req, fmt.Sprintf("%x", sha256.Sum256([]byte(body))), "ecr", ecr.Region, asked); err != nil {
		return password{}, err
	}
	api := endpoint{host: ecr.API}
	res, err := backOff{next: guard{client: c, endpoint: api}, first: c.firstWait}.RoundTrip(req)
	if err != nil {
		return password{}, api.explain(err)
	}
	defer res.Body.Close()
	var reply struct {
		Error string `json:"__type"`
		Data  []struct {
			// Token is "username:password", in base64 on the wire.
			Token     []byte  `json:"authorizationToken"`
			ExpiresAt float64 `json:"expiresAt"`
		} `json:"authorizationData"`
	}
	if err := json.NewDecoder(res.Body).Decode(&reply); err == nil && res.StatusCode == http.StatusOK && len(reply.Data) > 0 {
		username, secret, _ := strings.Cut(string(reply.Data[0].Token), ":")
		expires := time.Unix(int64(reply.Data[0].ExpiresAt), 0)
		return password{hostrpc.RegistryLogin{Username: username, Password: secret}, asked.Add(expires.Sub(asked) / 2), expires}, nil
	}
	// The error's name may follow a namespace.
	switch name := reply.Error[strings.LastIndex(reply.Error, "#")+1:]; {
	case ecrRefusals[name] != "":
		return password{}, refuse(ErrLogin, "%s does not accept the access key %s: %s", ecr.API, key.Username, ecrRefusals[name])
	case name == "ThrottlingException" || res.StatusCode == http.StatusTooManyRequests:
		return password{}, refuse(ErrRateLimit, "%s gives the account no more passwords for now", ecr.API)
	case res.StatusCode/100 == 4:
		return password{}, refuse(ErrLogin, "%s answered %d to the access key %s", ecr.API, res.StatusCode, key.Username)
	}
	return password{}, refuse(ErrUnavailable, "%s answered %d, without a password", ecr.API, res.StatusCode)
}
