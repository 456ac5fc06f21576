package policy

import (
	"context"
	"fmt"
	"maps"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"

	"github.com/apilb/apilb/internal/kube"
)

// Edit changes the policy and its records, and creates the ConfigMap if need be. If someone
// else writes first, it calls change again on their result, so no edit is lost.
// It never overwrites what it cannot read, and writes nothing if nothing has changed.
func Edit(ctx context.Context, client kubernetes.Interface, namespace string, change func(*Policy) error) error {
	configMaps := client.CoreV1().ConfigMaps(namespace)
	raced := func(err error) bool { return apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) }
	return retry.OnError(wait.Backoff{Steps: 30, Duration: 20 * time.Millisecond, Factor: 1.1, Jitter: 3}, raced, func() error {
		cm, err := configMaps.Get(ctx, Name, metav1.GetOptions{})
		missing := apierrors.IsNotFound(err)
		if missing {
			cm = &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: Name, Namespace: namespace, Labels: map[string]string{"app.kubernetes.io/name": "apilb"}}}
		} else if err != nil {
			return err
		}
		if changed, err := apply(cm, change); err != nil || !changed {
			return err
		}
		if !missing {
			_, err = configMaps.Update(ctx, cm, metav1.UpdateOptions{FieldManager: fieldManager})
			return explainFull(err)
		}
		return explainFull(kube.CreateIn(ctx, client, namespace, func() error {
			_, err := configMaps.Create(ctx, cm, metav1.CreateOptions{FieldManager: fieldManager})
			return err
		}))
	})
}

// apply makes a change in a ConfigMap. It leaves the policy's text alone unless the policy or a drain's record changes.
func apply(cm *corev1.ConfigMap, change func(*Policy) error) (changed bool, err error) {
	p, err := parseData(cm)
	if err != nil {
		return false, fmt.Errorf("%w; mend it first, with: kubectl -n %s edit configmap %s", err, cm.Namespace, Name)
	}
	if p.Records, err = recordsIn(cm); err != nil {
		return false, fmt.Errorf("the annotation on ConfigMap %[1]s/%[2]s: %[3]w; use the apilb that wrote it, or remove it, with: kubectl -n %[1]s annotate configmap %[2]s %[4]s-",
			cm.Namespace, Name, err, RecordsAnnotation)
	}
	if p.Servers == nil {
		p.Servers = map[string]Server{}
	}
	if p.Records.Drains == nil {
		p.Records.Drains = map[string]Drain{}
	}
	textBefore, _ := p.Marshal()
	drainsBefore, recordsBefore := p.recordedDrains(), p.marshalRecords()
	if err := change(&p); err != nil {
		return false, err
	}
	text, err := p.Marshal()
	drains, records := p.recordedDrains(), p.marshalRecords()
	if err != nil || text == textBefore && records == recordsBefore {
		return false, err
	}
	if text != textBefore || !maps.Equal(drains, drainsBefore) {
		if len(drains) > 0 {
			// The records count only if this write changes the text, even when the drains were there already.
			text = fmt.Sprintf("# Written by apilb at %s.\n%s", time.Now().UTC().Format(time.RFC3339Nano), text)
		}
		if cm.Data == nil {
			cm.Data = map[string]string{}
		}
		cm.Data[Key] = text
		delete(cm.BinaryData, Key)
	}
	delete(cm.Annotations, RecordsAnnotation)
	if records != "" {
		metav1.SetMetaDataAnnotation(&cm.ObjectMeta, RecordsAnnotation, records)
	}
	return true, nil
}

// explainFull adds the remedy for a full etcd. An apiserver passes on etcd's words, with no reason code of its own.
func explainFull(err error) error {
	if err == nil || !strings.Contains(err.Error(), "database space exceeded") {
		return err
	}
	return fmt.Errorf(`%w; etcd is full, and takes no writes while it has the alarm NOSPACE: free space with "etcdctl compact" and "etcdctl defrag", `+
		`or raise --quota-backend-bytes, and then run "etcdctl alarm disarm"`, err)
}
