package client

import "encoding/json"

// In JSON, wait_durable is true, false or left out. In Go that takes two fields.

func waitDurable(wait, quick bool) *bool {
	if !wait && !quick {
		return nil
	}
	return &wait
}

// MarshalJSON implements [json.Marshaler].
func (r PauseRequest) MarshalJSON() ([]byte, error) {
	type fields PauseRequest
	return json.Marshal(struct {
		fields
		WaitDurable *bool `json:"wait_durable,omitempty"`
	}{fields(r), waitDurable(r.WaitDurable, r.Quick)})
}

// MarshalJSON implements [json.Marshaler].
func (r PauseAllRequest) MarshalJSON() ([]byte, error) {
	return PauseRequest{WaitDurable: r.WaitDurable, Quick: r.Quick}.MarshalJSON()
}

type policyFields SnapshotPolicySpec

type policyJSON struct {
	*policyFields
	WaitDurable *bool `json:"wait_durable,omitempty"`
}

// MarshalJSON implements [json.Marshaler].
func (s SnapshotPolicySpec) MarshalJSON() ([]byte, error) {
	return json.Marshal(policyJSON{(*policyFields)(&s), waitDurable(s.WaitDurable, s.QuickPause)})
}

// UnmarshalJSON implements [json.Unmarshaler].
func (s *SnapshotPolicySpec) UnmarshalJSON(data []byte) error {
	read := policyJSON{policyFields: (*policyFields)(s)}
	err := json.Unmarshal(data, &read)
	if wait := read.WaitDurable; wait != nil {
		s.WaitDurable, s.QuickPause = *wait, !*wait
	}
	return err
}
