package store

import (
	"cmp"
	"errors"
	"net/http"
	"regexp"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	smithyhttp "github.com/aws/smithy-go/transport/http"
)

// route is how to address a bucket. It begins as the AWS_* variables say, and changes only when the server's refusal of a
// request says what it wants instead. So it needs no setting, and stays as it is for a server that accepts it.
type route struct {
	region    string
	pathStyle bool
	condition condition
}

// maxRouteChanges bounds how often one request is sent again: once for the style of address, and once for the region.
const maxRouteChanges = 2

// virtualHostOnly has the codes with which servers refuse a bucket's name in the path, and those servers' conditions.
var virtualHostOnly = map[string]condition{
	"SecondLevelDomainForbidden": aliyunCondition,
	"PathStyleDomainForbidden":   tencentCondition,
}

// expectedRegion finds the region in the message of AuthorizationHeaderMalformed.
var expectedRegion = regexp.MustCompile(`expecting '([\w-]+)'`)

// learn changes the route as a request's error says.
func (r *route) learn(err error) {
	refusal, ok := errors.AsType[*smithyhttp.ResponseError](err)
	if !ok || refusal.Response == nil || refusal.Response.Response == nil {
		return
	}
	reply := refusal.Response
	if c, ok := virtualHostOnly[errorCode(err)]; ok {
		r.pathStyle, r.condition = false, c
	}
	// Google marks every reply so, including that to the read of a missing record, which precedes each create.
	if reply.Header.Get("X-Guploader-Uploadid") != "" {
		r.condition = googleCondition
	}
	if reply.StatusCode == http.StatusMovedPermanently || reply.StatusCode == http.StatusBadRequest {
		if match := expectedRegion.FindStringSubmatch(err.Error()); match != nil {
			r.region = match[1]
		}
		r.region = cmp.Or(reply.Header.Get("X-Amz-Bucket-Region"), r.region)
	}
}

func (b *bucket) currentRoute() route {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.route
}

// send makes a request by the bucket's route, and makes it again if the server asks for another address.
func (b *bucket) send(request func(address func(*s3.Options)) error) error {
	for changes := 0; ; changes++ {
		used := b.currentRoute()
		err := request(func(o *s3.Options) { o.Region, o.UsePathStyle = used.region, used.pathStyle })
		if err == nil {
			return nil
		}
		b.mu.Lock()
		b.route.learn(err)
		same := b.route.region == used.region && b.route.pathStyle == used.pathStyle
		b.mu.Unlock()
		if same || changes == maxRouteChanges {
			return err
		}
	}
}
