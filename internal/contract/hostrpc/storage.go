package hostrpc

// CaptureRef names a capture. IDs are 1 to 64 lower-case letters and digits.
type CaptureRef struct {
	Capture string `json:"capture"`
}

// CaptureList names several captures.
type CaptureList struct {
	Captures []string `json:"captures"`
	// Durable tells Forget that they live on in the store, so slots that wait for them may stay.
	Durable bool `json:"durable,omitempty"`
}

// VerifyResult is the reply of Verify.
type VerifyResult struct {
	Layers   int       `json:"layers"`
	Bytes    int64     `json:"bytes"`
	Problems []Problem `json:"problems,omitempty"`
}

// Problem is one missing or damaged object.
type Problem struct {
	Capture string `json:"capture"`
	Object  string `json:"object"`
	Message string `json:"message"`
}
