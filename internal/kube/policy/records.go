package policy

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/apilb/apilb/internal/kube"
)

const (
	// RecordsAnnotation holds the Records. Earlier releases refuse a policy with a field that they do not
	// know, but keep its annotations. On the same object, one write changes both or neither.
	RecordsAnnotation = kube.Prefix + "records"
	recordsVersion    = 1

	// fieldManager is a name that no earlier release uses.
	fieldManager = "apilb-policy-editor"
)

// Records are what the commands keep beside the policy. They have no effect on where requests go.
type Records struct {
	// Drains have the keys of Policy.Servers. A drain that was written by other means has no record.
	Drains map[string]Drain `json:"drains,omitempty"`
	// Lock is nil unless a roll runs, or was killed.
	Lock *Lock `json:"lock,omitempty"`
	// Unchecked are the servers that a roll began to restart, and has not found good since.
	Unchecked []string `json:"unchecked,omitempty"`
}

// Drain says who drained a server, and why.
type Drain struct {
	Owner  string `json:"owner"`
	Reason string `json:"reason,omitempty"`
	// Roll means that a roll made the drain, so that a later roll may lift it.
	Roll bool `json:"roll,omitempty"`
}

// Lock lets one roll run at a time.
type Lock struct {
	// ID is random, and Holder is for people to read.
	ID     string `json:"id"`
	Holder string `json:"holder"`
	// Acquired and Renewed are by the holder's clock.
	Acquired time.Time `json:"acquired"`
	Renewed  time.Time `json:"renewed"`
}

// storedRecords is the annotation's format.
type storedRecords struct {
	Version int `json:"version"`
	Records
}

// DrainOf returns who drained the server with an advertised address and a node, and why. Both are
// empty if it is not drained, or if its drain does not say. Of several drains, the most exact entry's counts.
func (p Policy) DrainOf(name, node string) (owner, reason string) {
	for _, key := range Keys(name, node) {
		if p.Servers[key].Drain {
			return p.Records.Drains[key].Owner, p.Records.Drains[key].Reason
		}
	}
	return "", ""
}

// Drain drains one entry of a policy that is being edited.
func (p *Policy) Drain(key string, record Drain) {
	p.Servers[key] = Server{Weight: p.Servers[key].Weight, Drain: true}
	p.Records.Drains[key] = record
}

// Undrain lifts the drains of some entries of a policy that is being edited.
func (p *Policy) Undrain(keys ...string) {
	for _, key := range keys {
		p.Servers[key] = Server{Weight: p.Servers[key].Weight}
	}
}

// recordsIn reads a ConfigMap's records.
func recordsIn(cm *corev1.ConfigMap) (Records, error) {
	text, found := cm.Annotations[RecordsAnnotation]
	if !found {
		return Records{}, nil
	}
	var stored storedRecords
	if err := json.Unmarshal([]byte(text), &stored); err != nil {
		return Records{}, err
	}
	if stored.Version != recordsVersion {
		return Records{}, fmt.Errorf("version %d is not known to this release, which reads version %d", stored.Version, recordsVersion)
	}
	// Another writer may have lifted a drain and made a new one. The text would be the same, so it cannot tell.
	if !lastWrittenByEdit(cm) {
		stored.Drains = nil
	}
	return stored.Records, nil
}

// lastWrittenByEdit goes by the apiserver, which gives a field to whoever last changed its value.
func lastWrittenByEdit(cm *corev1.ConfigMap) bool {
	return slices.ContainsFunc(cm.ManagedFields, func(entry metav1.ManagedFieldsEntry) bool {
		var fields struct {
			Data map[string]json.RawMessage `json:"f:data"`
		}
		return entry.Manager == fieldManager && entry.FieldsV1 != nil && json.Unmarshal(entry.FieldsV1.Raw, &fields) == nil && fields.Data["f:"+Key] != nil
	})
}

// recordedDrains returns the records of the drains that are in force.
func (p Policy) recordedDrains() map[string]Drain {
	drains := maps.Clone(p.Records.Drains)
	maps.DeleteFunc(drains, func(key string, _ Drain) bool { return !p.Servers[key].Drain })
	return drains
}

// marshalRecords returns the annotation's text, which is empty if there is nothing to keep.
func (p Policy) marshalRecords() string {
	r := p.Records
	if r.Drains = p.recordedDrains(); len(r.Drains)+len(r.Unchecked) == 0 && r.Lock == nil {
		return ""
	}
	text, _ := json.Marshal(storedRecords{recordsVersion, r}) // Plain fields cannot fail.
	return string(text)
}
