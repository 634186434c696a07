// Package resources holds the provider's resources.
//
// All of them share one life cycle, in this file. Each supplies a schema, its calls to the API, and
// one mapping from the API's object to the state.
package resources

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/hashicorp/terraform-plugin-framework-timeouts/resource/timeouts"
	"github.com/hashicorp/terraform-plugin-framework/diag"
	"github.com/hashicorp/terraform-plugin-framework/path"
	"github.com/hashicorp/terraform-plugin-framework/resource"
	"github.com/hashicorp/terraform-plugin-framework/resource/identityschema"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/planmodifier"
	"github.com/hashicorp/terraform-plugin-framework/resource/schema/stringplanmodifier"
	"github.com/hashicorp/terraform-plugin-framework/schema/validator"
	"github.com/hashicorp/terraform-plugin-framework/tfsdk"
	"github.com/hashicorp/terraform-plugin-framework/types"

	"github.com/warren-vm/warren/controlplane/client"
)

// defaultTimeout bounds an operation that only waits for a reply.
const defaultTimeout = 2 * time.Minute

var errNoClient = errors.New("the provider's endpoint or api_key is not known until apply; apply what they depend on first, with -target")

// Common is the part of the state that every resource has.
type Common struct {
	ID       types.String   `tfsdk:"id"`
	Name     types.String   `tfsdk:"name"`
	Timeouts timeouts.Value `tfsdk:"timeouts"`
}

func (c Common) common() Common { return c }

// model is the state M of an API object O.
type model[M, O any] interface {
	common() Common
	// from returns the state that describes the object. Where two spellings mean the same, such as
	// null and an empty list, it keeps the one in the receiver, which is a plan or an earlier state.
	from(O) M
}

// managed is a resource whose state is an M and whose API object is an O.
type managed[M model[M, O], O any] struct {
	// kind is the type's name without the provider's.
	kind        string
	description string
	// attributes are added to the common ones. A nil attribute removes one.
	attributes map[string]schema.Attribute
	// writeTimeout, if set, replaces defaultTimeout for create and update.
	writeTimeout time.Duration

	// writeOnly, if set, copies the attributes that a plan lacks from the configuration.
	writeOnly func(plan *M, config M)
	// create returns a leftBehind[O] if it fails and the object exists nonetheless.
	create func(context.Context, *client.Client, M) (O, error)
	update func(context.Context, *client.Client, M) (O, error)
	read   func(*client.Client, context.Context, string) (O, error)
	delete func(*client.Client, context.Context, string) error

	client *client.Client
}

// leftBehind is a failure to create that could not be undone.
type leftBehind[O any] struct {
	error
	object O
}

func (l leftBehind[O]) Unwrap() error { return l.error }

var _ interface {
	resource.ResourceWithConfigure
	resource.ResourceWithIdentity
	resource.ResourceWithImportState
} = (*managed[poolModel, client.Pool])(nil)

func (r *managed[M, O]) Metadata(_ context.Context, req resource.MetadataRequest, resp *resource.MetadataResponse) {
	resp.TypeName = req.ProviderTypeName + "_" + r.kind
}

func (r *managed[M, O]) Schema(ctx context.Context, _ resource.SchemaRequest, resp *resource.SchemaResponse) {
	attributes := map[string]schema.Attribute{
		"id": schema.StringAttribute{
			MarkdownDescription: "The ID, which never changes.",
			Computed:            true,
			PlanModifiers:       []planmodifier.String{stringplanmodifier.UseStateForUnknown()},
		},
		"name": schema.StringAttribute{
			MarkdownDescription: "A unique name: " + nameRule + ". It can change in place.",
			Required:            true,
			Validators:          []validator.String{validName},
		},
	}
	maps.Copy(attributes, r.attributes)
	maps.DeleteFunc(attributes, func(_ string, a schema.Attribute) bool { return a == nil })
	for name, a := range attributes {
		if number, ok := a.(schema.Int64Attribute); ok {
			number.CustomType = wholeNumber{}
			attributes[name] = number
		}
	}
	describe := func(d time.Duration) string { return fmt.Sprintf("A duration. Defaults to `%.0fm`.", d.Minutes()) }
	resp.Schema = schema.Schema{
		MarkdownDescription: r.description,
		Attributes:          attributes,
		Blocks: map[string]schema.Block{"timeouts": timeouts.Block(ctx, timeouts.Opts{
			Create: true, CreateDescription: describe(cmp.Or(r.writeTimeout, defaultTimeout)),
			Update: true, UpdateDescription: describe(cmp.Or(r.writeTimeout, defaultTimeout)),
			Read: true, ReadDescription: describe(defaultTimeout),
			Delete: true, DeleteDescription: describe(defaultTimeout),
		})},
	}
}

func (r *managed[M, O]) IdentitySchema(_ context.Context, _ resource.IdentitySchemaRequest, resp *resource.IdentitySchemaResponse) {
	resp.IdentitySchema = identityschema.Schema{Attributes: map[string]identityschema.Attribute{
		"id": identityschema.StringAttribute{Description: "The ID.", RequiredForImport: true},
	}}
}

func (r *managed[M, O]) Configure(_ context.Context, req resource.ConfigureRequest, _ *resource.ConfigureResponse) {
	r.client, _ = req.ProviderData.(*client.Client)
}

// ImportState takes a name too, because Read replaces what it is given by the real ID.
func (r *managed[M, O]) ImportState(ctx context.Context, req resource.ImportStateRequest, resp *resource.ImportStateResponse) {
	resource.ImportStatePassthroughWithIdentity(ctx, path.Root("id"), path.Root("id"), req, resp)
}

func (r *managed[M, O]) Create(ctx context.Context, req resource.CreateRequest, resp *resource.CreateResponse) {
	r.operate(ctx, "create", r.planned(req.Plan, req.Config), timeouts.Value.Create, cmp.Or(r.writeTimeout, defaultTimeout), &resp.Diagnostics, func(call context.Context, m M) error {
		object, err := r.create(call, r.client, m)
		if left, ok := errors.AsType[leftBehind[O]](err); ok {
			// Terraform marks it tainted, and so replaces it instead of losing track of it.
			object = left.object
		} else if err != nil {
			return err
		}
		r.save(ctx, m.from(object), &resp.State, resp.Identity, &resp.Diagnostics)
		return err
	})
}

func (r *managed[M, O]) Read(ctx context.Context, req resource.ReadRequest, resp *resource.ReadResponse) {
	r.operate(ctx, "read", req.State.Get, timeouts.Value.Read, defaultTimeout, &resp.Diagnostics, func(call context.Context, m M) error {
		object, err := r.read(r.client, call, m.common().ID.ValueString())
		switch {
		case errors.Is(err, client.ErrNotFound):
			// The framework requires an identity even for a removed resource, and OpenTofu 1.11 sends none.
			resp.Diagnostics.Append(resp.Identity.SetAttribute(ctx, path.Root("id"), m.common().ID)...)
			resp.State.RemoveResource(ctx)
		case err != nil:
			return err
		default:
			r.save(ctx, m.from(object), &resp.State, resp.Identity, &resp.Diagnostics)
		}
		return nil
	})
}

// Update leaves the earlier state in place if it fails.
func (r *managed[M, O]) Update(ctx context.Context, req resource.UpdateRequest, resp *resource.UpdateResponse) {
	r.operate(ctx, "update", r.planned(req.Plan, req.Config), timeouts.Value.Update, cmp.Or(r.writeTimeout, defaultTimeout), &resp.Diagnostics, func(call context.Context, m M) error {
		object, err := r.update(call, r.client, m)
		if err == nil {
			r.save(ctx, m.from(object), &resp.State, resp.Identity, &resp.Diagnostics)
		}
		return err
	})
}

func (r *managed[M, O]) Delete(ctx context.Context, req resource.DeleteRequest, resp *resource.DeleteResponse) {
	r.operate(ctx, "delete", req.State.Get, timeouts.Value.Delete, defaultTimeout, &resp.Diagnostics, func(call context.Context, m M) error {
		if err := r.delete(r.client, call, m.common().ID.ValueString()); !errors.Is(err, client.ErrNotFound) {
			return err
		}
		return nil
	})
}

// planned loads a plan, with its write-only attributes.
func (r *managed[M, O]) planned(plan tfsdk.Plan, config tfsdk.Config) func(context.Context, any) diag.Diagnostics {
	return func(ctx context.Context, into any) diag.Diagnostics {
		diags := plan.Get(ctx, into)
		if m, ok := into.(*M); ok && r.writeOnly != nil {
			var configured M
			diags.Append(config.Get(ctx, &configured)...)
			r.writeOnly(m, configured)
		}
		return diags
	}
}

// operate loads a plan or a state, runs do under the operation's timeout, and reports its failure.
func (r *managed[M, O]) operate(
	ctx context.Context,
	verb string,
	load func(context.Context, any) diag.Diagnostics,
	timeout func(timeouts.Value, context.Context, time.Duration) (time.Duration, diag.Diagnostics),
	fallback time.Duration,
	diags *diag.Diagnostics,
	do func(context.Context, M) error,
) {
	var m M
	if diags.Append(load(ctx, &m)...); diags.HasError() {
		return
	}
	limit, problems := timeout(m.common().Timeouts, ctx, fallback)
	if diags.Append(problems...); diags.HasError() {
		return
	}
	err := errNoClient
	if r.client != nil {
		call, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		err = do(call, m)
	}
	if err == nil {
		return
	}
	name := m.common().Name
	if name.IsNull() { // during an import
		name = m.common().ID
	}
	diags.AddError(fmt.Sprintf("Cannot %s %s %s", verb, strings.ReplaceAll(r.kind, "_", " "), name), err.Error()+advice(verb, limit, err))
}

func (r *managed[M, O]) save(ctx context.Context, m M, state *tfsdk.State, identity *tfsdk.ResourceIdentity, diags *diag.Diagnostics) {
	diags.Append(state.Set(ctx, m)...)
	diags.Append(identity.SetAttribute(ctx, path.Root("id"), m.common().ID)...)
}

// advice returns a paragraph on what to do about err, or nothing.
func advice(verb string, limit time.Duration, err error) string {
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Sprintf("\n\nThis did not finish within %s. Raise %s in the resource's timeouts block to wait longer.", limit, verb)
	case errors.Is(err, client.ErrUnauthorized):
		return "\n\nCheck the provider's api_key, or WARREN_API_KEY."
	case errors.Is(err, client.ErrConflict) && verb == "create":
		return "\n\nTo manage something that exists already, import it by its name or ID."
	case errors.Is(err, client.ErrConflict) && verb == "delete" && strings.Contains(err.Error(), "pool"):
		return "\n\nTerraform deletes before it updates. If this apply also stops a pool from using it, apply the pool's change first."
	}
	return ""
}
