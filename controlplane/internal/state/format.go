package state

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"reflect"
	"slices"
	"strings"
)

// FormatVersion is written in every log entry and snapshot. A release reads its own version and
// all earlier ones. Raise it when an older release would misread what this one writes.
const FormatVersion = 2

// Command is one change to the state.
type Command interface {
	apply(tx *tx) error
}

// commandTypes gives each command its name in the log. Names are never changed or reused.
var commandTypes = map[string]reflect.Type{
	"init_cluster":          reflect.TypeFor[InitCluster](),
	"add_key":               reflect.TypeFor[AddKey](),
	"revoke_key":            reflect.TypeFor[RevokeKey](),
	"put_team":              reflect.TypeFor[PutTeam](),
	"delete_team":           reflect.TypeFor[DeleteTeam](),
	"record_audit":          reflect.TypeFor[RecordAudit](),
	"add_join_token":        reflect.TypeFor[AddJoinToken](),
	"add_host":              reflect.TypeFor[AddHost](),
	"set_host_address":      reflect.TypeFor[SetHostAddress](),
	"put_node":              reflect.TypeFor[PutNode](),
	"remove_member":         reflect.TypeFor[RemoveMember](),
	"put_join_token":        reflect.TypeFor[PutJoinToken](),
	"add_backup":            reflect.TypeFor[AddBackup](),
	"delete_backup":         reflect.TypeFor[DeleteBackup](),
	"set_store":             reflect.TypeFor[SetStore](),
	"start_over_in_store":   reflect.TypeFor[StartOverInStore](),
	"begin_restore":         reflect.TypeFor[BeginRestore](),
	"confirm_restore":       reflect.TypeFor[ConfirmRestore](),
	"set_standing":          reflect.TypeFor[SetStanding](),
	"set_lease":             reflect.TypeFor[SetLease](),
	"restore_sandbox":       reflect.TypeFor[RestoreSandbox](),
	"add_template":          reflect.TypeFor[AddTemplate](),
	"update_template":       reflect.TypeFor[UpdateTemplate](),
	"delete_template":       reflect.TypeFor[DeleteTemplate](),
	"try_build":             reflect.TypeFor[TryBuild](),
	"finish_build":          reflect.TypeFor[FinishBuild](),
	"add_class_capture":     reflect.TypeFor[AddClassCapture](),
	"put_image":             reflect.TypeFor[PutImage](),
	"touch_image":           reflect.TypeFor[TouchImage](),
	"add_image_capture":     reflect.TypeFor[AddImageCapture](),
	"add_sized_capture":     reflect.TypeFor[AddSizedCapture](),
	"touch_sized_captures":  reflect.TypeFor[TouchSizedCaptures](),
	"evict_sized_captures":  reflect.TypeFor[EvictSizedCaptures](),
	"evict_images":          reflect.TypeFor[EvictImages](),
	"put_image_layer":       reflect.TypeFor[PutImageLayer](),
	"evict_image_layers":    reflect.TypeFor[EvictImageLayers](),
	"put_docker_image":      reflect.TypeFor[PutDockerImage](),
	"remove_docker_image":   reflect.TypeFor[RemoveDockerImage](),
	"put_registry_login":    reflect.TypeFor[PutRegistryLogin](),
	"delete_registry_login": reflect.TypeFor[DeleteRegistryLogin](),
	"set_secrets_key":       reflect.TypeFor[SetSecretsKey](),
	"forget_secrets_key":    reflect.TypeFor[ForgetSecretsKey](),
	"set_trust":             reflect.TypeFor[SetTrust](),
	"put_secret":            reflect.TypeFor[PutSecret](),
	"delete_secret":         reflect.TypeFor[DeleteSecret](),
	"hold_for_build":        reflect.TypeFor[HoldForBuild](),
	"add_upload":            reflect.TypeFor[AddUpload](),
	"expire_cached":         reflect.TypeFor[ExpireCached](),
	"reserve_build":         reflect.TypeFor[ReserveBuild](),
	"start_reserved":        reflect.TypeFor[StartReserved](),
	"assign_tags":           reflect.TypeFor[AssignTags](),
	"remove_tags":           reflect.TypeFor[RemoveTags](),
	"put_volume":            reflect.TypeFor[PutVolume](),
	"forget_volume":         reflect.TypeFor[ForgetVolume](),
	"put_pool":              reflect.TypeFor[PutPool](),
	"delete_pool":           reflect.TypeFor[DeletePool](),
	"forget_former_pool":    reflect.TypeFor[ForgetFormerPool](),
	"put_policy":            reflect.TypeFor[PutPolicy](),
	"delete_policy":         reflect.TypeFor[DeletePolicy](),
	"add_sandboxes":         reflect.TypeFor[AddSandboxes](),
	"claim_sandbox":         reflect.TypeFor[ClaimSandbox](),
	"set_deadline":          reflect.TypeFor[SetDeadline](),
	"set_egress":            reflect.TypeFor[SetEgress](),
	"set_paused_retention":  reflect.TypeFor[SetPausedRetention](),
	"pause_sandbox":         reflect.TypeFor[PauseSandbox](),
	"keep_paused":           reflect.TypeFor[KeepPaused](),
	"run_sandbox":           reflect.TypeFor[RunSandbox](),
	"end_sandbox":           reflect.TypeFor[EndSandbox](),
	"delete_sandbox":        reflect.TypeFor[DeleteSandbox](),
	"record_activity":       reflect.TypeFor[RecordActivity](),
	"record_capture":        reflect.TypeFor[RecordCapture](),
	"mark_durable":          reflect.TypeFor[MarkDurable](),
	"lose_capture":          reflect.TypeFor[LoseCapture](),
	"hand_in":               reflect.TypeFor[HandIn](),
	"publish_snapshot":      reflect.TypeFor[PublishSnapshot](),
	"delete_snapshots":      reflect.TypeFor[DeleteSnapshots](),
}

var commandNames = func() map[reflect.Type]string {
	names := make(map[reflect.Type]string, len(commandTypes))
	for name, t := range commandTypes {
		names[t] = name
	}
	return names
}()

type entry[Body any] struct {
	Version int    `json:"version"`
	Type    string `json:"type"`
	Body    Body   `json:"body"`
}

// Encode returns the command's log entry.
func Encode(c Command) ([]byte, error) {
	name, ok := commandNames[reflect.TypeOf(c)]
	if !ok {
		return nil, fmt.Errorf("%T has no name in the log", c)
	}
	return json.Marshal(entry[Command]{FormatVersion, name, c})
}

// Decode reads a log entry. A replica that cannot must stop, or it would differ from the others.
func Decode(data []byte) (Command, error) {
	var e entry[json.RawMessage]
	if data, e.Body = cutLast(data, `,"body":`); e.Body != nil {
		data = append(slices.Clip(data), '}')
	}
	if err := json.Unmarshal(data, &e); err != nil {
		return nil, fmt.Errorf("decode a log entry: %w", err)
	}
	if err := checkVersion(e.Version); err != nil {
		return nil, fmt.Errorf("decode a log entry: %w", err)
	}
	t, ok := commandTypes[e.Type]
	if !ok {
		return nil, fmt.Errorf("the log holds the command %q, which needs a newer release", e.Type)
	}
	body := reflect.New(t)
	if err := json.Unmarshal(e.Body, body.Interface()); err != nil {
		return nil, fmt.Errorf("decode the command %q: %w", e.Type, err)
	}
	c, _ := body.Elem().Interface().(Command)
	return c, nil
}

func checkVersion(v int) error {
	if v < 1 || v > FormatVersion {
		return fmt.Errorf("it has format version %d, and this release reads up to %d", v, FormatVersion)
	}
	return nil
}

// line is one line of a snapshot: first the version, then each record, and last the end mark.
type line[Record any] struct {
	Version int    `json:"version,omitempty"`
	Table   string `json:"table,omitempty"`
	Record  Record `json:"record,omitempty"`
	End     bool   `json:"end,omitempty"`
}

// Save writes the view as a snapshot. Equal states give equal bytes.
func (v View) Save(w io.Writer) error {
	buffered := bufio.NewWriterSize(w, 256<<10)
	enc := json.NewEncoder(buffered)
	if err := enc.Encode(line[any]{Version: FormatVersion}); err != nil {
		return err
	}
	for _, t := range storedTables {
		for record := range t.dump(v.txn) {
			if err := enc.Encode(line[any]{Table: t.tableName(), Record: record}); err != nil {
				return err
			}
		}
	}
	return errors.Join(enc.Encode(line[any]{End: true}), buffered.Flush())
}

// readLine leaves a record unparsed, and valid until the next call.
func readLine(lines *bufio.Scanner) (line[json.RawMessage], error) {
	if !lines.Scan() || lines.Err() != nil {
		return line[json.RawMessage]{}, cmp.Or(lines.Err(), io.ErrUnexpectedEOF)
	}
	head, record := cutLast(lines.Bytes(), `,"record":`)
	if table, ok := bytes.CutPrefix(head, []byte(`{"table":"`)); ok && record != nil {
		return line[json.RawMessage]{Table: strings.TrimSuffix(string(table), `"`), Record: record}, nil
	}
	var l line[json.RawMessage]
	err := json.Unmarshal(lines.Bytes(), &l)
	return l, err
}

// cutLast splits an object before the field that is written last, so that the field's value, which
// is most of it, is parsed only once. The value is nil if the object is not of that form.
func cutLast(object []byte, field string) (head, value []byte) {
	head, value, _ = bytes.Cut(object, []byte(field))
	if value, closed := bytes.CutSuffix(bytes.TrimSpace(value), []byte("}")); closed {
		return head, value
	}
	return object, nil
}

// loadTables reads a snapshot's records up to the end mark. It finishes each table before the next, so
// that the keys of only one wait to be sorted.
func (tx *tx) loadTables(lines *bufio.Scanner) error {
	var table string
	var load func(json.RawMessage) error
	for finish := func() {}; ; {
		l, err := readLine(lines)
		if err != nil {
			return fmt.Errorf("read the snapshot: %w", err)
		}
		if l.End {
			finish()
			return nil
		}
		if load == nil || l.Table != table {
			i := slices.IndexFunc(storedTables, func(t anyTable) bool { return t.tableName() == l.Table })
			if i < 0 {
				return fmt.Errorf("the snapshot holds the table %q, which needs a newer release", l.Table)
			}
			finish()
			load, finish = storedTables[i].loader(tx)
			table = l.Table
		}
		if err := load(l.Record); err != nil {
			return fmt.Errorf("read a %s from the snapshot: %w", l.Table, err)
		}
	}
}

// Restore replaces the state with a snapshot's. After an error the state is unchanged.
func (s *Store) Restore(r io.Reader) error {
	lines := bufio.NewScanner(r)
	lines.Buffer(make([]byte, 256<<10), math.MaxInt)
	header, err := readLine(lines)
	if err != nil {
		return fmt.Errorf("read the snapshot's header: %w", err)
	}
	if err := checkVersion(header.Version); err != nil {
		return fmt.Errorf("read the snapshot: %w", err)
	}
	tx := &tx{txn: newTxn(), replaces: s.db.Load()}
	if err := tx.loadTables(lines); err != nil {
		return err
	}
	tx.countTogether(func() {
		for sb := range sandboxes.under(tx.txn, byID, "") {
			tx.countSandbox(sb, 1)
			tx.noteOldestCheckpoint(sb.ID)
		}
	})
	for d := range dockerImages.under(tx.txn, byID, "") {
		tx.count(dockerBytesCounter(d.Team), d.storedBytes())
	}
	for r := range auditRuns.under(tx.txn, byID, "") {
		tx.countAudit(r)
	}
	for team, u := range tx.view().Teams().countUsage() {
		usages.put(tx.txn, teamUsage{team, u})
	}
	s.db.Store(tx.txn.seal())
	s.changed.Raise()
	return nil
}
