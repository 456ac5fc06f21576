package policy

import (
	_ "embed"
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
)

// recordsVersion1 must open in every later release.
//
//go:embed testdata/version1.json
var recordsVersion1 string

// store is a cluster that tracks field managers, as an apiserver does.
type store struct {
	t *testing.T
	*fake.Clientset
}

func (s store) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s store) edit(change func(*Policy)) error {
	return Edit(s.t.Context(), s, "ns", func(p *Policy) error { change(p); return nil })
}

func (s store) get() *corev1.ConfigMap {
	cm, err := s.CoreV1().ConfigMaps("ns").Get(s.t.Context(), Name, metav1.GetOptions{})
	s.must(err)
	return cm
}

// byHand writes as a person or an earlier release does.
func (s store) byHand(change func(*corev1.ConfigMap)) {
	cm := s.get()
	change(cm)
	_, err := s.CoreV1().ConfigMaps("ns").Update(s.t.Context(), cm, metav1.UpdateOptions{FieldManager: "apilb"})
	s.must(err)
}

func (s store) expect(when, wantOwner, wantReason string) {
	s.t.Helper()
	p, err := FromConfigMap(s.get())
	s.must(err)
	_, drained := p.For("10.0.0.2:6443", "cp-2")
	if owner, reason := p.DrainOf("10.0.0.2:6443", "cp-2"); owner != wantOwner || reason != wantReason || !drained {
		s.t.Errorf("%s: drained is %t, by %q for %q", when, drained, owner, reason)
	}
}

func drained(t *testing.T) store {
	s := store{t, fake.NewClientset()}
	s.must(s.edit(func(p *Policy) { p.Drain("cp-2", Drain{Owner: "ann", Reason: "a fan"}) }))
	return s
}

func TestFormatOfTheRecords(t *testing.T) {
	s := drained(t)
	s.must(s.edit(func(p *Policy) { p.Drain("10.0.0.1", Drain{}) }))
	s.byHand(func(cm *corev1.ConfigMap) { cm.Annotations[RecordsAnnotation] = recordsVersion1 })
	s.expect("from the file", "bo@desk", "a new disk")
	if p, _ := FromConfigMap(s.get()); p.marshalRecords()+"\n" != recordsVersion1 {
		t.Errorf("they are written as %s", p.marshalRecords())
	}
}

func TestARecordIsOfOneDrainOnly(t *testing.T) {
	s := drained(t)
	s.must(s.edit(func(p *Policy) { p.Servers["cp-3"] = Server{Weight: new(5)} }))
	s.byHand(func(cm *corev1.ConfigMap) { cm.Data["README"] = "ours" })
	s.expect("after changes to other things", "ann", "a fan")

	text := s.get().Data[Key]
	s.byHand(func(cm *corev1.ConfigMap) { cm.Data[Key] = strings.Replace(text, "true", "false", 1) })
	s.byHand(func(cm *corev1.ConfigMap) { cm.Data[Key] = text })
	s.expect("after it was lifted and made again by hand", "", "")
	s.must(s.edit(func(p *Policy) { p.Servers["cp-3"] = Server{Weight: new(6)} }))
	s.expect("after a later edit", "", "")

	s.byHand(func(cm *corev1.ConfigMap) { cm.Data[Key] = "servers:\n  cp-2:\n    drain: true\nversion: 1\n" })
	s.must(s.edit(func(p *Policy) { p.Drain("cp-2", Drain{Owner: "bo"}) }))
	s.expect("after a drain by hand was given an owner", "bo", "")
	s.must(s.edit(func(p *Policy) { p.Undrain("cp-2") }))
	if cm := s.get(); len(cm.Annotations) > 0 || cm.Data[Key] != "version: 1\n" {
		t.Errorf("an undrain left %q and %q", cm.Annotations, cm.Data)
	}
}

func TestALockLeavesTheTextAlone(t *testing.T) {
	s, text := drained(t), "# Ours\nversion: 1"
	s.byHand(func(cm *corev1.ConfigMap) { cm.Data[Key] = text })
	s.must(s.edit(func(p *Policy) { p.Records.Lock = &Lock{ID: "a"} }))
	if p, _ := FromConfigMap(s.get()); p.Records.Lock == nil || s.get().Data[Key] != text {
		t.Errorf("got %v", s.get())
	}
}

func TestUnreadableRecordsStopEditsButNoDrain(t *testing.T) {
	for text, want := range map[string]string{`{"version":2}`: "reads version 1", "{": "end of JSON"} {
		s := drained(t)
		s.byHand(func(cm *corev1.ConfigMap) { cm.Annotations[RecordsAnnotation] = text })
		s.expect(text, "", "")
		if err := s.edit(func(p *Policy) { p.Undrain("cp-2") }); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), RecordsAnnotation+"-") {
			t.Errorf("%s: got %v", text, err)
		}
	}
}

func TestAFullEtcdIsExplained(t *testing.T) {
	s := drained(t)
	s.PrependReactor("update", "configmaps", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, nil, apierrors.NewInternalError(errors.New("etcdserver: mvcc: database space exceeded"))
	})
	if err := s.edit(func(p *Policy) { p.Undrain("cp-2") }); err == nil || !strings.Contains(err.Error(), "NOSPACE") || !strings.Contains(err.Error(), "alarm disarm") {
		t.Errorf("got %v", err)
	}
}
