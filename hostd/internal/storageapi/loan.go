package storageapi

// Loan is a new layer of memory for the caller to write, with layer.OpenLoan. That saves the round trip and the
// copy which each write to MemoryOutFile costs.
type Loan struct {
	Path  string `json:"path"`
	Bytes int64  `json:"bytes"`
}
