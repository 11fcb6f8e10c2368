#!/usr/bin/env bash
# The commands behind every file in this folder. Run them here, then: python ../tables.py
set -e

paper="--protocol paper --dataset set5,set14"
ccs bench -fo paper-adaptive.json $paper --ratio all --method adaptive
ccs bench -fo paper-multirate.json $paper,bsds100 --ratio all --method multirate
ccs bench -fo paper-mrccsnet.json $paper,bsds100 --method mrccsnet
ccs bench -fo paper-networks.json $paper --ratio all --method csnet,rkccsnet
ccs bench -fo paper-tv.json --protocol paper --dataset set5 --ratio all --method tv
ccs bench -fo paper-bcs-spl.json --protocol paper --dataset set5 --ratio all --method bcs-spl
ccs bench -fo paper-gsr.json --protocol paper --dataset set5 --ratio 1/16 --method gsr

ccs bench -fo native-adaptive.json --dataset set5,set14 --ratio all --method adaptive
ccs bench -fo native-adaptive-set11.json --dataset set11 --ratio 1%,4%,1/16,10%,25%,30%,50% --method adaptive
ccs bench -fo native-multirate.json --dataset set5,set14,set11 --ratio all --method multirate
ccs bench -fo native-multirate-set11.json --dataset set11 --ratio 4%,10%,30% --method multirate
ccs bench -fo native-mrccsnet.json --dataset set11 --method mrccsnet
ccs bench -fo native-networks.json --dataset set11 --ratio 1/16,1/4,1/2 --method csnet,rkccsnet
ccs bench -fo native-solvers.json --dataset set11 --ratio 1/4 --method tv,bcs-spl,gsr
ccs bench -fo initial.json --dataset set11 --ratio 10%,25%,50% --method initial

ccs bench -fo default-step-luma.json --as-file --ratio all --method multirate
ccs bench -fo default-step-luma-adaptive.json --as-file --ratio all --method adaptive
ccs bench -fo default-step-rgb.json --as-file --rgb --method adaptive,multirate,jpeg,webp,avif,avif-psnr
ccs bench -fo default-quality.json --rgb --quality 75 --method adaptive,jpeg,webp,avif,avif-psnr

sizes="--rgb --bpp 0.25,0.5,1"
halved="--dataset bsds100 --scale 0.5"
ccs bench -fo size-set14-adaptive.json $sizes --method adaptive
ccs bench -fo size-set14-adaptive-payload.json $sizes --method adaptive --payload-only
ccs bench -fo size-set14-file.json $sizes --method multirate
ccs bench -fo size-set14-payload.json $sizes --method multirate --payload-only
ccs bench -fo size-set14-codecs.json $sizes --method jpeg,webp,avif,avif-psnr
ccs bench -fo size-bsds100-adaptive.json $sizes $halved --method adaptive
ccs bench -fo size-bsds100-adaptive-payload.json $sizes $halved --method adaptive --payload-only
ccs bench -fo size-bsds100-file.json $sizes $halved --method multirate
ccs bench -fo size-bsds100-payload.json $sizes $halved --method multirate --payload-only
ccs bench -fo size-bsds100-codecs.json $sizes $halved --method jpeg,webp,avif,avif-psnr

for sigma in 0 2 5 10 20; do ccs bench -fo noise-$sigma.json --protocol paper --dataset set5 --noise $sigma --method adaptive,multirate,mrccsnet; done

ccs bench -fo speed.json --speed
(cd .. && ccs compare coffee.png --ratio 1/16 --as-file --method adaptive,multirate,tv,jpeg,webp,avif-psnr -fo sheet.jpg)

short="--data bsds400 --model mrccsnet --steps 160 --batch-size 2"
ccs train $short --out full.safetensors
ccs train $short --out block.safetensors --sensing block
ccs train $short --out no-shortcuts.safetensors --sensing no-shortcuts
ccs train $short --out no-reuse.safetensors --no-reuse
ccs bench -fo ablation-mrccsnet.json --protocol paper --method full.safetensors,block.safetensors,no-shortcuts.safetensors,no-reuse.safetensors

short="--data bsds400 --model multirate --steps 240 --batch-size 8 --crop 64 --rate 0.002"
ccs train $short --out base.safetensors
ccs train $short --out attention.safetensors --attention
ccs train $short --out no-noise.safetensors --no-noise
for sigma in 0 20; do ccs bench -fo ablation-multirate-$sigma.json --protocol paper --ratio 1/4 --noise $sigma --method base.safetensors,attention.safetensors,no-noise.safetensors; done
