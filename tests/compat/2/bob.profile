# A throng profile.
# name: bob
# group: default
# expires: 2095-06-10T22:41:59Z
[profile]
format = 1
relay = 127.0.0.1:7400
relay_key = ea9bda70e8d3a8ad1d99e7ae5404a4b7f77d4621b75acda21b9ce84f69705b4b
authority = 5e697b702929794eae289fd62cc34b5e4082f6f23a8af112de18bb51b88a4c34
credential = 0a430a03626f62120764656661756c741a20bfa8188e0614132a76ae68ca0b83
credential = 24c83c2d1c888b5c1991e494920828e11326209d8ff4fbd7f9980328b7e6ccdf
credential = 0e3008380212205e697b702929794eae289fd62cc34b5e4082f6f23a8af112de
credential = 18bb51b88a4c341a40bec9533f4e8ebfdb4bd6bf86bf32a65f6d48e3639c6ea2
credential = 157d2bb890ee60373de3363f972760f7b414dbd7bdce4ab42d060ca1cfdad3f4
credential = d97efe9eddb63e3705

# A secret throng key.
[key]
format = 1
type = client
secret = d4a9614e7f194cfd4c6c6b0f0f2a4183203496e6d3fedf39df66e9ec1ca939ba
