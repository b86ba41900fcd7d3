// Trains an artifact on ONNX Runtime's own API, knowing only the artifact's files.
// Usage: train ARTIFACT DATA.safetensors EPOCHS INPUT=ARRAY...

#include <onnxruntime_cxx_api.h>

#include <cstring>
#include <fstream>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

using json = nlohmann::json;
using Shape = std::vector<int64_t>;

const int64_t kBatch = 32;
const std::map<std::string, ONNXTensorElementDataType> kTypes = {
    {"float32", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT}, {"float64", ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE},
    {"int64", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64},   {"bool", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL}};

struct Safetensors {
  std::string bytes;
  json header;
  uint64_t length;

  explicit Safetensors(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    bytes.assign(std::istreambuf_iterator<char>(file), {});
    if (bytes.size() < 8) throw std::runtime_error("cannot read " + path);
    std::memcpy(&length, bytes.data(), 8);
    header = json::parse(bytes.substr(8, length));
  }

  std::string_view data(const std::string& name) const {
    const size_t from = header.at(name)["data_offsets"][0], to = header.at(name)["data_offsets"][1];
    return std::string_view(bytes).substr(8 + length + from, to - from);
  }
};

// A tensor with a copy of these bytes, or with zeros if there are none.
Ort::Value Tensor(const std::string& dtype, const Shape& shape, std::string_view data) {
  auto value = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size(), kTypes.at(dtype));
  const size_t size = value.GetTensorSizeInBytes();
  if (!data.empty() && data.size() != size) throw std::runtime_error("an array is not of type " + dtype);
  data.empty() ? std::memset(value.GetTensorMutableRawData(), 0, size) : std::memcpy(value.GetTensorMutableRawData(), data.data(), size);
  return value;
}

int main(int argc, char** argv) try {
  if (argc < 5) throw std::runtime_error("usage: train ARTIFACT DATA.safetensors EPOCHS INPUT=ARRAY...");
  const std::string folder = argv[1];
  const json manifest = json::parse(std::ifstream(folder + "/manifest.json"));
  const json &step = manifest.at("onnx")["models"]["step"], &signature = manifest["signatures"]["train"];
  const Safetensors weights(folder + "/weights.safetensors"), data(argv[2]);
  std::map<std::string, std::string> arrays;
  for (int n = 4; n < argc; ++n) {
    const std::string pair = argv[n];
    arrays[pair.substr(0, pair.find('='))] = pair.substr(pair.find('=') + 1);
  }

  Ort::Env env;
  Ort::Session session(env, (folder + "/" + step["file"].get<std::string>()).c_str(), Ort::SessionOptions());
  std::vector<const char*> input_names, output_names;
  std::vector<Ort::Value> inputs;
  std::map<std::string, size_t> input_at, output_at;
  for (auto port = step["inputs"].begin(); port != step["inputs"].end(); ++port) {
    input_at[port.key()] = inputs.size();
    input_names.push_back(port.key().c_str());
    inputs.emplace_back(nullptr);
    if (const std::string key = (*port)[1]; (*port)[0] == "state") {
      const json& state = manifest["state"][key];
      inputs.back() = Tensor(state["dtype"], state["shape"], state.value("stored", true) ? weights.data(key) : "");
    }
  }
  for (auto port = step["outputs"].begin(); port != step["outputs"].end(); ++port) {
    output_at[port.key()] = output_names.size();
    output_names.push_back(port.key().c_str());
  }

  const int64_t rows = data.header.at(arrays.begin()->second)["shape"][0];
  for (int epoch = 1; epoch <= std::stoi(argv[3]); ++epoch) {
    double total = 0;
    for (int64_t start = 0; start < rows; start += kBatch) {
      const int64_t count = std::min(kBatch, rows - start);
      for (const auto& [input, array] : arrays) {
        Shape shape = data.header.at(array)["shape"];
        shape[0] = count;
        const size_t row = data.data(array).size() / rows;
        inputs[input_at.at(input)] = Tensor(signature["tensors"][input]["dtype"], shape, data.data(array).substr(start * row, count * row));
      }
      auto outputs = session.Run({}, input_names.data(), inputs.data(), inputs.size(), output_names.data(), output_names.size());
      if (const int64_t fault = *outputs[output_at["fault"]].GetTensorData<int64_t>())
        throw std::runtime_error(signature["guards"][fault - 1]["problem"].get<std::string>());
      total += *outputs[output_at["loss"]].GetTensorData<float>() * count;
      for (const auto& [output, input] : step["feeds"].items()) inputs[input_at[input]] = std::move(outputs[output_at[output]]);
    }
    std::cout << "epoch " << epoch << ": loss " << total / rows << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << "Error: " << error.what() << std::endl;
  return 1;
}
