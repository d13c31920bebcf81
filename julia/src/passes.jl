# The passes of the ABI on any number of batch axes. Each returns its results and a function from their
# gradients to the inputs'.

const Named = Dict{Symbol,AbstractArray}
const DIFFERENTIABLE = (:q, :k, :v, :bias, :sinks)

# The inputs that the sizes of the results follow from. Pages are refused without lengths.
const SIZING = (:q, :k, :v, :q_offsets, :kv_offsets, :page_table, :kv_lengths)

is_packed(arrays::Named) = haskey(arrays, :q_offsets) || haskey(arrays, :kv_offsets)

"""
How many axes come before the batch axes. Packed sequences are the ABI's last batch axis, and Julia's first: an
array that has an entry for each sequence counts that axis as its own.
"""
function own_axes(arrays::Named, name::Symbol, numbers=(;))
    field = field_named(name)
    # A result, or its gradient, ends with the batch axes of q. An input's gradient is like that input.
    if field === nothing
        input = Symbol(chopprefix(String(name), "d_"))
        input in DIFFERENTIABLE && return own_axes(arrays, input)
        return ndims(arrays[name])::Int - ndims(arrays[:q])::Int + own_axes(arrays, :q)
    end
    rows = field.rows
    lacks_sequences = length(rows) == 1 && haskey(arrays, rows[1][1] === :T ? :q_offsets : :kv_offsets) &&
                      all(block -> something(get(numbers, block, nothing), 1) == 1, rows[1][2:end])
    return field.own_axes + (is_packed(arrays) && !lacks_sequences)
end

batch_of(arrays::Named) = collect(Int, size(arrays[:q])[(own_axes(arrays, :q) + 1):end])

"How many of those batch axes one call takes."
batch_room(arrays::Named) = is_packed(arrays) ? 1 : 2

function views_of(arrays::Named, options::Options)
    batch = batch_of(arrays)
    views = Dict{Symbol,View}()
    for (name, array) in arrays
        is_pool = name in (:k, :v) && haskey(arrays, :page_table)
        own = is_pool ? 4 : own_axes(arrays, name, options.numbers)
        view = views[name] = View(name, array, own, is_pool ? own : own + length(batch))
        fits(size, whole) = size == whole || (size == 1 && !(name in (:k, :v)))
        all(splat(fits), zip(view.sizes[batch_axes(view)], batch)) ||
            throw(ArgumentError("$name has size $(size(array)), but q's batch axes are $(Tuple(batch))"))
    end
    return views
end

"The views of each call, with the number of its first sequence. Batch axes fold into one if they can."
function calls_of(arrays::Named, options::Options)
    views, batch, room = views_of(arrays, options), batch_of(arrays), batch_room(arrays)
    length(batch) <= room && return [(views, 0)]
    flat = Dict(name => folded(view, batch) for (name, view) in views)
    any(isnothing, values(flat)) || return [(Dict{Symbol,View}(flat), 0)]
    sequences = prod(batch[1:room]) * (is_packed(arrays) ? sequence_count(arrays) : 1)
    indices = vec(CartesianIndices(Tuple(batch[(room + 1):end])))
    return [(Dict(name => sliced(view, index) for (name, view) in views), (number - 1) * sequences)
            for (number, index) in enumerate(indices)]
end

sequence_count(arrays::Named) = haskey(arrays, :q_offsets) ? size(arrays[:q_offsets], 1) - 1 : size(arrays[:q], 4)

"Calls f(problem, results, gradients) for each call that the arrays need."
function each_call(f, arrays::Named, scale, options::Options)
    GC.@preserve arrays for (views, first_sequence) in calls_of(arrays, options)
        problem, results, gradients = Problem(), Results(), Gradients()
        foreach(((name, value),) -> (problem[name] = value), options.numbers)
        problem[:scale] = scale === nothing ? nothing : expect(:scale, scale, Real, "a number")
        problem[:dropout_origin] = (first_sequence, 0, 0, 0)
        for (name, view) in views
            field = name === :weights ? :out : name === :d_weights ? :d_out : name
            owner = hasfield(Results, field) ? results : hasfield(Gradients, field) ? gradients : problem
            owner === problem ? (problem[field] = Tensor(view)) : setfield!(owner, field, Tensor(view))
        end
        f(problem, results, gradients)
    end
end

function inputs_of(options::Options, q, k, v, bias, sinks)
    @nospecialize
    arrays = copy(options.arrays)
    for (name, array) in zip(DIFFERENTIABLE, (q, k, v, bias, sinks))
        array === nothing || (arrays[name] = readable(array))
        name in (:q, :k, :v) && array !== nothing && ndims(array) < 3 && throw(ArgumentError(
            "$name has size $(size(array)), but must be (head_dim, nheads, seq_len, batch...)"))
    end
    return arrays
end

allocate(like::AbstractArray, T, sizes) = similar(storage(like), T, Tuple(sizes))

"The element type and the sizes of out, or without v of the weights, and those of lse, as the library gives them."
function described(arrays::Named, options::Options)
    q = arrays[:q]
    dtype_of(haskey(arrays, :v) ? :out : :weights, something(options.out_eltype, eltype(q)))  # or it throws
    batch, calls = batch_of(arrays), calls_of(arrays, options)
    first_index = CartesianIndex(ntuple(_ -> 1, max(length(batch) - batch_room(arrays), 0)))
    # A loop over an empty batch has no first call.
    views = isempty(calls) ? Dict(n => sliced(v, first_index) for (n, v) in views_of(arrays, options)) : calls[1][1]
    problem, results = Problem(), Results()
    foreach(name -> haskey(views, name) && (problem[name] = Tensor(views[name])), SIZING)
    check(ccall(entry(:heedful_describe_results), Int32, (Ptr{UInt64}, Ref{Results}), problem.words, results))
    call_axes = length(views[:q].sizes) - (ndims(q) - length(batch))  # which give way to the whole batch's
    return map((results.out, results.lse)) do x
        T = x.dtype == views[:q].dtype ? eltype(q) : findfirst(==(x.dtype), DTYPES)
        return T, [Int[x.sizes[axis] for axis in x.rank:-1:(call_axes + 1)]; batch]
    end
end

"The gradients of q, k, v, bias and sinks; nothing for one that is absent or not wanted."
function gradients_of(run, arrays::Named, scale, options::Options, wanted)
    arrays, batch, room = copy(arrays), batch_of(arrays), batch_room(arrays)
    loops = length(calls_of(arrays, options)) != 1
    inputs = Named(name => arrays[name] for name in DIFFERENTIABLE if haskey(arrays, name) && name in wanted)
    for (name, x) in inputs
        # The calls of a loop each write their own term of a broadcast gradient.
        sizes = loops ? [size.(Ref(x), 1:(own_axes(arrays, name) + room))...; batch[(room + 1):end]] : size(x)
        arrays[Symbol(:d_, name)] = allocate(x, eltype(x), sizes)
    end
    each_call(run, arrays, scale, options)
    return map(DIFFERENTIABLE) do name
        haskey(inputs, name) || return nothing
        x, terms = inputs[name], arrays[Symbol(:d_, name)]
        summed = [axis for axis in 1:ndims(terms) if size(terms, axis) != size(x, axis)]
        return reshape(isempty(summed) ? terms : sum(terms; dims=summed), size(x))
    end
end

function attention_pass(q, k, v, bias, sinks, scale, options::Options, for_backward::Bool)
    @nospecialize q k v bias sinks scale
    arrays = inputs_of(options, q, k, v, bias, sinks)
    like = storage(arrays[:q])
    (T, sizes), of_lse = described(arrays, options)
    out = arrays[:out] = allocate(like, something(options.out_eltype, T), sizes)
    lse = arrays[:lse] = allocate(like, of_lse...)
    for_backward && (arrays[:lse_residual] = similar(lse))
    maxima = options.with_max ? (arrays[:max_logits] = similar(lse)) : nothing
    backend = Ref(Int32(0))
    each_call(arrays, scale, options) do problem, results, _
        results.for_backward = for_backward
        perform(:heedful_forward, like, problem, results)
        backend[] = results.backend
    end

    function backward(d_out, d_lse, wanted)
        given = Named(:d_out => d_out === nothing ? zero(out) : cotangent(:d_out, d_out, out))
        d_lse === nothing || (given[:d_lse] = cotangent(:d_lse, d_lse, lse))
        return gradients_of(merge(arrays, given), scale, options, wanted) do problem, results, gradients
            results.backend = backend[]
            perform(:heedful_backward, like, problem, results, gradients)
        end
    end
    return (out, lse, maxima), backward
end

function longest(arrays::Named, options::Options, offsets::Symbol, maximum_name::Symbol)
    given = get(options.numbers, maximum_name, nothing)
    return given === nothing ? maximum(diff(Array(arrays[offsets]); dims=1); init=0) : max(given, 0)
end

function scores_pass(q, k, bias, sinks, scale, options::Options)
    @nospecialize q k bias sinks scale
    options.with_max && throw(ArgumentError("return_max_logits needs fused attention: no scores, and no fdrop"))
    arrays = inputs_of(options, q, k, nothing, bias, sinks)
    like = storage(arrays[:q])
    (T, sizes), _ = described(arrays, options)
    # For packed sequences the library leaves S and T to its caller.
    haskey(arrays, :kv_offsets) && (sizes[1] = longest(arrays, options, :kv_offsets, :max_kv_len))
    haskey(arrays, :q_offsets) && (sizes[2] = longest(arrays, options, :q_offsets, :max_q_len))
    weights = allocate(like, something(options.out_eltype, T), sizes)
    each_call(merge(arrays, Named(:weights => weights)), scale, options) do problem, results, _
        perform(:heedful_scores, like, problem, Ref(results.out))
    end

    function backward(d_weights, wanted)
        given = Named(:d_weights => cotangent(:d_weights, d_weights, weights))
        return gradients_of(merge(arrays, given), scale, options, wanted) do problem, _, gradients
            perform(:heedful_scores_backward, like, problem, gradients)
        end
    end
    return weights, backward
end

"Runs a pass of a merge. `lists` are outs, lses and, backward, their gradients; `fields` go into `other`."
function perform_merge(name::Symbol, lists, other; fields...)
    # The parts have any batch axes in common, so as one they are only reshaped.
    flat(x, own) = readable(reshape(x, size.(Ref(x), 1:own)..., prod(size(x)[(own + 1):end])))
    flats = [[flat(x, isodd(i) ? 3 : 2) for x in list] for (i, list) in enumerate(lists)]
    others = [field => flat(x, field in (:lse, :d_lse) ? 2 : 3) for (field, x) in fields if x !== nothing]
    tensor(x) = Tensor(View("a part", x, ndims(x), ndims(x)))
    tensors = [map(tensor, list) for list in flats]
    GC.@preserve flats others tensors begin
        parts = Parts()
        parts.count = length(lists[1])
        for (field, list) in zip((:outs, :lses, :d_outs, :d_lses), tensors)
            setfield!(parts, field, pointer(list))
        end
        foreach(((field, x),) -> setfield!(other, field, tensor(x)), others)
        perform(name, storage(flats[1][1]), parts, other)
    end
end

function merge_pass(outs, lses)
    !isempty(outs) && length(outs) == length(lses) || throw(ArgumentError(
        "outs has $(length(outs)) parts and lses $(length(lses)), but both must have one or more each"))
    batch = size(first(outs))[4:end]
    all(x -> size(x)[4:end] == batch, outs) && all(x -> size(x)[3:end] == batch, lses) ||
        throw(ArgumentError("every part must end with the batch axes $batch"))
    like(x) = allocate(readable(x), eltype(x), size(x))
    out, lse = like(first(outs)), like(first(lses))
    perform_merge(:heedful_merge, (outs, lses), Results(); out, lse)

    function backward(d_out, d_lse)
        d_outs, d_lses = map(like, outs), map(like, lses)
        d_out = d_out === nothing ? zero(out) : cotangent(:d_out, d_out, out)
        d_lse = d_lse === nothing ? nothing : cotangent(:d_lse, d_lse, lse)
        perform_merge(:heedful_merge_backward, (outs, lses, d_outs, d_lses), Gradients(); d_out, d_lse)
        return d_outs, d_lses
    end
    return (out, lse), backward
end

"The weights times the values, for an `fdrop` that cannot be fused."
function product_pass(weights, v)
    heads, batch = size(weights, 3), size(weights)[4:end]
    size(v, 3) == size(weights, 1) && size(v)[4:end] == batch && heads % size(v, 2) == 0 || throw(ArgumentError(
        "v has size $(size(v)), which does not fit weights of size $(size(weights))"))
    each_head = [(h, cld(h, heads ÷ size(v, 2)), b) for h in 1:heads, b in CartesianIndices(batch)]
    out = allocate(weights, eltype(v), (size(v, 1), heads, size(weights, 2), batch...))
    @views for (h, g, b) in each_head
        mul!(out[:, h, :, b], v[:, g, :, b], weights[:, :, h, b])
    end

    function backward(gradient)
        d_out, d_weights, d_v = cotangent(:d_out, gradient, out), similar(weights), zero(v)
        @views for (h, g, b) in each_head
            mul!(d_weights[:, :, h, b], v[:, g, :, b]', d_out[:, h, :, b])
            mul!(d_v[:, g, :, b], d_out[:, h, :, b], weights[:, :, h, b]', true, true)
        end
        return d_weights, d_v
    end
    return out, backward
end
