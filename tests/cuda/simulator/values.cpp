// The few kernels that are carried out, on small contiguous tensors. Any other leaves its output as the memory was.
//
// Filling, converting and concatenating only move values. Integers are also added, multiplied, compared and summed,
// since torch's own code passes sizes and votes through the card. No float is ever computed, and a whole tensor's
// sum or mean is given as 0, so that a loss is finite. A kernel is recognised by the name that torch registers.
#include <map>
#include <regex>

#include "card.h"
#include "numbers.h"

using namespace sim;

namespace {

constexpr size_t MOST_ELEMENTS = 1 << 16;

Type type_named(const std::string& name) {
    static const auto& types = *new std::map<std::string, Type>{
        {"unsigned char", Type::Byte}, {"signed char", Type::Char}, {"short", Type::Short},
        {"int", Type::Int},            {"long", Type::Long},        {"c10::Half", Type::Half},
        {"float", Type::Float},        {"double", Type::Double},    {"bool", Type::Bool},
        {"c10::BFloat16", Type::BFloat16}};
    return types.count(name) ? types.at(name) : Type::Other;
}

// aten/src/ATen/native/cuda/CUDALoops.cuh: these kernels take the count, the functor, and the tensors, output first.
Effect each_element(void** arguments, Type output, std::function<Number(size_t)> value) {
    size_t count = *(int*)arguments[0];
    void* to = *(void**)arguments[2];
    return [=] {
        for (size_t index = 0; count <= MOST_ELEMENTS && index < count; index++) store(output, to, index, value(index));
    };
}

// aten/src/ATen/native/cuda/FillKernel.cu: the functor's only field is the value.
Reader filling(Type type) {
    return [=](dim3, void** arguments) {
        return each_element(arguments, type, [value = load(type, arguments[1], 0)](size_t) { return value; });
    };
}

Effect convert(void** arguments, Type from, Type to) {
    return each_element(arguments, to, [=, source = ((void**)arguments[2])[1]](size_t i) { return load(from, source, i); });
}

// aten/src/ATen/native/cuda/Shape.cu: the second argument has arrays of `batch` inputs, offsets, sizes, counts, and
// flags for contiguity.
Reader concatenating(size_t element, size_t batch) {
    return [=](dim3 grid, void** arguments) -> Effect {
        auto inputs = (const char**)arguments[1];
        auto offsets = (const unsigned*)(inputs + batch), counts = offsets + 2 * batch;
        auto is_contiguous = (const bool*)(counts + batch);
        std::vector<std::tuple<char*, const char*, size_t>> pieces;
        for (unsigned index = 0; index < grid.y && *(int*)arguments[3] == 0; index++) {
            char* to = *(char**)arguments[0] + size_t(offsets[index]) * *(unsigned*)arguments[4] * element;
            if (is_contiguous[index] && counts[index] <= MOST_ELEMENTS)
                pieces.emplace_back(to, inputs[index], counts[index] * element);
        }
        return [=] {
            for (auto [to, from, size] : pieces) memmove(to, from, size);
        };
    };
}

// aten/src/ATen/native/cuda/Loops.cuh, and ufunc/add.h: a functor holds its scalar operand, if it has one.
Reader calculating(Type type, const std::string& functor, const std::string& operation) {
    return [=](dim3, void** arguments) {
        void** tensors = (void**)arguments[2];
        bool has_scalar = functor == "AUnaryFunctor" || functor == "CUDAFunctorOnSelf_add";
        bool adds = operation.empty(), compares = operation == "CompareEq", is_equal = compares && !*(int*)arguments[1];
        Number scalar = has_scalar ? load(type, arguments[1], !adds) : 0;
        Number alpha = adds ? load(type, arguments[1], has_scalar) : 1;
        void *left = tensors[1], *right = has_scalar ? nullptr : tensors[2];
        return each_element(arguments, compares ? Type::Bool : type, [=](size_t index) -> Number {
            Number one = load(type, left, index), other = right ? load(type, right, index) : scalar;
            return compares ? (one == other) == is_equal : adds ? one + alpha * other : one * other;
        });
    };
}

// aten/src/ATen/native/cuda/Reduce.cuh, and aten/src/ATen/cuda/detail/OffsetCalculator.cuh.
template <int TENSORS>
struct Offsets {
    unsigned dimensions, sizes[25][3], strides[25][TENSORS];
};

template <typename Element>
struct Reduction {
    Element operation, identity;
    int element_size, inputs, outputs, other_settings[13];
    Offsets<1> of_input;
    Offsets<2> of_output;
    const char* from;
    Element* to;
};

Effect sum(dim3, void** arguments) {
    return [given = *(Reduction<int64_t>*)arguments[0]] {
        if (given.outputs != 1 || given.of_input.dimensions > 1 || size_t(given.inputs) > MOST_ELEMENTS) return;
        uint64_t total = 0;
        for (int index = 0; index < given.inputs; index++)
            total += *(int64_t*)(given.from + size_t(index) * given.of_input.strides[0][0]);
        *given.to = total;
    };
}

template <typename Element>
Effect zero(dim3, void** arguments) {
    auto& given = *(Reduction<Element>*)arguments[0];
    return [to = given.to, outputs = given.outputs] { std::fill_n(to, outputs == 1, 0); };
}

}  // namespace

Reader sim::reader_for(const std::string& name) {
    std::smatch found;
    auto has = [&](const char* pattern) { return std::regex_search(name, found, std::regex(pattern)); };
    if (has(R"(CatArrInputTensorMetadata<[^,]*OpaqueType<(\d+)u>, unsigned int, (\d+))"))
        return concatenating(std::stoi(found[1]), std::stoi(found[2]));
    if (has("reduce_kernel<.*[^_]sum_functor<long, long, long>")) return sum;
    if (has("reduce_kernel<.*(?:[^_a-z]sum_functor|MeanOps)<(float|double), \\1, \\1"))
        return found[1] == "float" ? zero<float> : zero<double>;
    if (!has("vectorized_elementwise_kernel<|unrolled_elementwise_kernel<.*TrivialOffsetCalculator")) return {};
    if (has("FillFunctor<([^>]*)>")) return filling(type_named(found[1]));
    // aten/src/ATen/native/cuda/Copy.cu, and MemoryAccess.cuh for the loader and the storer, which begin with a type.
    if (has("direct_copy_kernel_cuda.*LoadWithCast"))
        return [](dim3, void** arguments) { return convert(arguments, *(Type*)arguments[5], *(Type*)arguments[6]); };
    if (has("::converting_copy_kernel_cuda<([^,]*), ([^>]*)>.*\\}, std::array"))
        return [from = type_named(found[1]), to = type_named(found[2])](dim3, void** arguments) {
            return convert(arguments, from, to);
        };
    if (has("::(b?)float16(tofloat32)?_copy_kernel_cuda.*lambda\\(([^)]*)\\)#\\d+\\}, std::array")) {
        Type narrow = found[1].length() ? Type::BFloat16 : Type::Half, to = found[2].length() ? Type::Float : narrow;
        return [to, from = type_named(found[3])](dim3, void** arguments) { return convert(arguments, from, to); };
    }
    if (has("(AUnaryFunctor|BinaryFunctor)<(int|long), .*::(Mul|CompareEq)Functor.*std::array") ||
        has("(CUDAFunctor_add|CUDAFunctorOnSelf_add)<(int|long)>"))
        return name.find("WithCast") == name.npos ? calculating(type_named(found[2]), found[1], found[3]) : nullptr;
    return {};
}
