package gateway

import (
	"net/http"
	"regexp"
	"strings"
)

// A request that names its sandbox in headers or by a signature has the API's own host name. To a browser the
// reply then comes from the console's origin, where an API key is kept. This file keeps such replies from acting
// in that origin's name. The guest agent is not trusted either, because root in the guest can replace it.

// The directive "sandbox" gives a page an origin of its own, unless it has allow-same-origin.
const (
	policyForPorts = "sandbox allow-scripts allow-forms allow-popups allow-modals allow-downloads"
	policyForFiles = "sandbox"
)

// originWideHeaders change how a browser treats the whole origin.
var originWideHeaders = []string{
	"Alt-Svc", "Clear-Site-Data", "Nel", "Report-To", "Service-Worker-Allowed", "Strict-Transport-Security", "Use-As-Dictionary",
}

// documentType matches the content types that a browser would show as more than text or a picture.
var documentType = regexp.MustCompile(`(?i)html|xml|xsl|pdf|multipart`)

// refuseServiceWorker refuses a script that would answer the console's requests from then on.
func refuseServiceWorker(r *http.Request, to target) error {
	if !to.ownOrigin && r.Header.Get("Service-Worker") != "" {
		return refuse(http.StatusForbidden, "A service worker must come from the sandbox's own host name, PORT-ID.DOMAIN")
	}
	return nil
}

// confine changes the headers of a guest's reply, unless that has an origin of its own.
func confine(h http.Header, to target) {
	if to.ownOrigin {
		return
	}
	for _, name := range originWideHeaders {
		h.Del(name)
	}
	// A cache goes by the URL, so it would later give this reply for the console's page or for another sandbox's.
	h.Set("Cache-Control", "no-store")
	if !to.agent() {
		h.Add("Content-Security-Policy", policyForPorts) // a browser obeys every policy that it gets
		return
	}
	h.Add("Content-Security-Policy", policyForFiles)
	h.Set("X-Content-Type-Options", "nosniff")
	if !to.owner && documentType.MatchString(strings.Join(h["Content-Type"], ",")) {
		disposition := "attachment"
		if _, filename, ok := strings.Cut(h.Get("Content-Disposition"), ";"); ok {
			disposition += ";" + filename
		}
		h.Set("Content-Disposition", disposition)
	}
}
